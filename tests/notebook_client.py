"""nbclient, without its lost wake-up.

For an Output widget, nbclient sends messages on the shell socket while it also awaits the cell's reply there. The send
bypasses asyncio, and can consume ZeroMQ's edge-triggered notification of that reply. The client then waits for the
whole cell timeout beside an idle kernel.
"""

import zmq
from jupyter_client import AsyncKernelClient
from jupyter_client.channels import AsyncZMQSocketChannel
from nbclient import NotebookClient


class RearmingChannel(AsyncZMQSocketChannel):
    def send(self, msg):
        super().send(msg)
        self.socket.get(zmq.EVENTS)  # pyzmq wakes a pending poll if this shows a message.


class RearmingKernelClient(AsyncKernelClient):
    shell_channel_class = RearmingChannel


class RearmingNotebookClient(NotebookClient):
    def create_kernel_manager(self):
        manager = super().create_kernel_manager()
        manager.client_factory = RearmingKernelClient
        return manager
