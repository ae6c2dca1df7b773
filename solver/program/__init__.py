"""Turns a torch function into a program of scalar instructions, differentiates it and runs it natively.

recording = record(function, inputs)        # run once on one instance, taping the operations
trace = lower(recording)                    # a graph of scalars; raises Unsupported
y = trace.outputs[0]
program = trace.compile([y, trace.jacobian(y, trace.inputs[0])])
values, jacobians = program(operands, indices, batch, count)
"""

from solver.program._dispatch import captured_by
from solver.program._lower import lower
from solver.program._program import Program, available
from solver.program._record import Recording, record
from solver.program._rows import sum_rows, take_rows
from solver.program._tape import Unsupported
from solver.program._trace import Trace

__all__ = [
    "Program",
    "Recording",
    "Trace",
    "Unsupported",
    "available",
    "captured_by",
    "lower",
    "record",
    "sum_rows",
    "take_rows",
]
