# ranger's side of ranger.py. Its arguments are TABLE ROWS FEATURES MTRY TREES REPORT.
# Standard input and output are the channel of sim.host.confine, so nothing else may be printed.

arguments <- commandArgs(trailingOnly = TRUE)
rows <- as.integer(arguments[2])
features <- as.integer(arguments[3])
mtry <- as.integer(arguments[4])
trees <- as.integer(arguments[5])
channel <- file("stdin", "r")

ask <- function(message) {
  cat(message, "\n", sep = "")
  flush(stdout())
  stopifnot(length(readLines(channel, 1)) == 1)
}

swap_ins <- function() {
  as.numeric(sub("pswpin ", "", grep("^pswpin ", readLines("/proc/vmstat"), value = TRUE)))
}

# A matrix of doubles, given as x and y, reaches ranger's C++ without a copy. A formula or a data frame does not.
grow <- function(rows, trees) {
  table <- file(arguments[1], "rb")
  on.exit(close(table))
  y <- readBin(table, "double", rows)
  x <- readBin(table, "double", rows * features)
  dim(x) <- c(rows, features)
  dimnames(x) <- list(NULL, paste0("x", seq_len(features)))
  ranger::ranger(
    x = x, y = y, classification = TRUE, num.trees = trees, mtry = mtry, min.node.size = 1, max.depth = 0,
    num.threads = 1, oob.error = FALSE, write.forest = FALSE, verbose = FALSE, seed = 1
  )
}

# R loads code on first use, and that belongs to the idle interpreter.
invisible(c(grow(50, 1), swap_ins(), gc()))

ask(sprintf('["enter", %d]', Sys.getpid()))
before <- swap_ins()
forest <- grow(rows, trees)
pages <- swap_ins() - before
ask('["leave", 0, 0]')

stopifnot(forest$num.trees == trees, forest$num.samples == rows, forest$treetype == "Classification")
writeLines(sprintf("%.0f", pages), arguments[6])
