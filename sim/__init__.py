"""A machine with little memory, simulated or real, behind one storage interface."""

lazy from sim.access import Array, begin_step, load, store, touch
lazy from sim.array import SimulatedArray
lazy from sim.compiler.decorators import helper, inline, kernel
lazy from sim.errors import BudgetError, HostError, PluginError
lazy from sim.host.storage import HostStorage
lazy from sim.machine.clock import Cpu, charge
lazy from sim.machine.device import Device
lazy from sim.machine.spec import MachineSpec
lazy from sim.machine.state import DIVIDE, LOOKUP, STEP, Machine
lazy from sim.simulated import SimulatedStorage, simulate
lazy from sim.storage import Buffer, File, Storage

__all__ = [
    "DIVIDE",
    "LOOKUP",
    "STEP",
    "Array",
    "BudgetError",
    "Buffer",
    "Cpu",
    "Device",
    "File",
    "HostError",
    "HostStorage",
    "Machine",
    "MachineSpec",
    "PluginError",
    "SimulatedArray",
    "SimulatedStorage",
    "Storage",
    "begin_step",
    "charge",
    "helper",
    "inline",
    "kernel",
    "load",
    "simulate",
    "store",
    "touch",
]
