"""Turns a torch function into a program of scalar instructions, differentiates it and runs it natively.

recording = record(function, inputs)        # run once on one instance, taping the operations
trace = lower(recording)                    # a graph of scalars; raises Unsupported
y = trace.outputs[0]
program = trace.compile([y, trace.jacobian(y, trace.inputs[0])])
values, jacobians = program(operands, indices, batch, count)
"""

from solver._program.batching import CallLog, Dependence, dependence
from solver._program.captures import captured_by, graph_nodes, map_tensors, outside_reads
from solver._program.dtypes import as_operand
from solver._program.fusion import fused
from solver._program.guards import Part
from solver._program.indexing import name_of_call
from solver._program.lost_derivatives import LostDerivatives
from solver._program.lowering import lower
from solver._program.observation import Observation, observe, with_autograd
from solver._program.placeholder import FUSING, RECORDING, Placeholder, Recorder
from solver._program.pointwise import absolute, number, pointwise, select
from solver._program.program import Program, available, saveable
from solver._program.recording import Recording, record
from solver._program.rows import sum_rows, take_rows
from solver._program.runner import (
    RecordedStep,
    Runner,
    as_number,
    diagonals,
    join,
    largest,
    rare_work,
    repeat,
    total,
    when,
)
from solver._program.scalars import ZERO, Scalars
from solver._program.tape import Unsupported
from solver._program.trace import Trace
from solver._program.trees import flatten, leaves, map_leaves

__all__ = [
    "FUSING",
    "RECORDING",
    "CallLog",
    "Dependence",
    "LostDerivatives",
    "Placeholder",
    "Observation",
    "Part",
    "Program",
    "RecordedStep",
    "Recorder",
    "Recording",
    "Runner",
    "Scalars",
    "Trace",
    "Unsupported",
    "ZERO",
    "absolute",
    "as_number",
    "as_operand",
    "available",
    "captured_by",
    "dependence",
    "diagonals",
    "flatten",
    "fused",
    "graph_nodes",
    "join",
    "largest",
    "leaves",
    "lower",
    "map_leaves",
    "pointwise",
    "map_tensors",
    "name_of_call",
    "number",
    "observe",
    "outside_reads",
    "rare_work",
    "record",
    "repeat",
    "saveable",
    "select",
    "sum_rows",
    "take_rows",
    "total",
    "when",
    "with_autograd",
]
