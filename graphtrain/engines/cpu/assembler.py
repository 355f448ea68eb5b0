"""From a program to the interpreter's instructions: the backward pass, and a place for each value."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtrain.engines.cpu.layout import ABSENT, INSTRUCTION, Code
from graphtrain.engines.cpu.parameters import FlatParameters, padded
from graphtrain.engines.program import Op, Program, Value

_OPERANDS = ("out", "a", "b", "c")


@dataclass(frozen=True)
class Assembly:
    instructions: np.ndarray
    # Every shard must finish a phase before any starts the next.
    phase_ptr: np.ndarray
    # Rows of: where a weight lies, where its transpose goes, its rows and its columns.
    transposes: np.ndarray
    transposed_size: int
    # The columns of workspace that each node and each graph needs.
    node_width: int
    graph_width: int
    output_width: int


def assemble(program: Program, parameters: FlatParameters, training: bool, outputs: list[Value]) -> Assembly:
    assembler = _Assembler(program, parameters, training)
    for op in program.ops:
        assembler.forward(op)
    column = 0
    for value in outputs:
        assembler.emit(Code.OUTPUT, value, a=value, slot=column)
        column += value.width
    if training:
        assembler.gradients[program.logits] = assembler.compute(Code.LOSS, program.logits, a=program.logits)
        for op in reversed(program.ops):
            assembler.backward(op)
    widths = _allocate(assembler.instructions)
    records = [
        tuple(instruction.get(name, ABSENT) for name in INSTRUCTION.names or ())
        for instruction in assembler.instructions
    ]
    return Assembly(
        np.array(records, dtype=INSTRUCTION),
        np.array([0, *assembler.barriers, len(records)]),
        np.array(assembler.transposes, dtype=np.int64),
        assembler.transposed_size,
        *widths,
        column,
    )


class _Assembler:
    def __init__(self, program: Program, parameters: FlatParameters, training: bool) -> None:
        self.parameters, self.training = parameters, training
        self.instructions: list[dict[str, Any]] = []
        self.barriers: list[int] = []
        self.gradients: dict[Value, Value] = {}
        self.transposes: list[tuple[int, int, int, int]] = []
        self.transposed_size = 0
        self.values = len(program.ops)
        self.constants = {op.out for op in program.ops if op.kind == "graph_attr"}

    def emit(self, code: Code, shape: Value, **fields: Any) -> None:
        present = {name: value for name, value in fields.items() if value is not None}
        self.instructions.append(
            {"code": code, "of_graphs": shape.of_graphs, "width": shape.width, "flag": 0} | present
        )

    def compute(self, code: Code, shape: Value, **fields: Any) -> Value:
        """Emit an instruction that makes a new value."""
        self.values += 1
        out = shape._replace(number=self.values)
        self.emit(code, shape, out=out, **fields)
        return out

    def barrier(self) -> None:
        self.barriers.append(len(self.instructions))

    def settings(self, op: Op) -> dict[str, Any]:
        """The fields that an op's forward and backward instructions share."""
        fields: dict[str, Any] = {"inner": op.source.width if op.source else 0}
        if op.weight is not None:
            fields["weight"] = self.parameters.offset(op.weight, op.first_column)
        if op.bias is not None:
            fields["bias"] = self.parameters.offset(op.bias)
        if op.kind == "batch_norm":
            fields["slot"] = self.parameters.norm_offsets[self.parameters.norms.index(op.detail)]
        if op.kind == "dropout":
            fields |= {"slot": op.out.number, "rate": op.detail if self.training else 0.0}
        return fields

    def forward(self, op: Op) -> None:
        settings = self.settings(op)
        if op.kind == "batch_norm" and self.training:
            self.emit(Code.MOMENTS, op.out, a=op.source, **settings)
            self.barrier()
        name = {"dense": "product", "pool": "pool_max" if op.detail == "max" else "pool"}.get(op.kind, op.kind)
        self.emit(
            Code[name.upper()],
            op.out,
            out=op.out,
            a=op.source,
            b=op.addend,
            flag=op.relu or op.detail == "mean",
            **settings,
        )

    def backward(self, op: Op) -> None:
        if op.out in self.constants:
            return
        dy, x, settings = self.gradients.pop(op.out), op.source, self.settings(op)
        if op.relu:
            dy = self.compute(Code.RELU_BACK, dy, a=dy, b=op.out)
        if op.addend is not None:
            self.accumulate(op.addend, dy)
        if op.bias is not None and op.kind not in ("batch_norm", "edge_aggregate"):
            self.emit(Code.BIAS_GRADIENT, dy, a=dy, **settings)
        if x is None:
            self.emit(Code.EMBED_GRADIENT, dy, a=dy, **settings)
        elif op.kind == "dense":
            self.emit(Code.WEIGHT_GRADIENT, dy, a=x, b=dy, **settings)
            if x not in self.constants:
                self.transposes.append((settings["weight"], self.transposed_size, x.width, dy.width))
                self.add_into(x, Code.PRODUCT_BACK, a=dy, inner=dy.width, slot=self.transposed_size)
                self.transposed_size += dy.width * padded(x.width)
        elif op.kind == "aggregate":
            self.add_into(x, Code.AGGREGATE_BACK, a=dy)
        elif op.kind == "pool" and op.detail != "max":
            self.add_into(x, Code.SPREAD, a=dy, flag=op.detail == "mean")
        elif op.kind == "pool":
            self.accumulate(x, self.compute(Code.POOL_MAX_BACK, x, a=dy, b=x, c=op.out))
        elif op.kind == "add":
            self.accumulate(x, dy)
        elif op.kind in ("spread", "dropout"):
            self.accumulate(x, self.compute(Code.POOL if op.kind == "spread" else Code.DROPOUT, x, a=dy, **settings))
        else:
            if op.kind == "batch_norm":
                self.emit(Code.BATCH_NORM_SUMS, dy, a=dy, b=x, **settings)
                self.barrier()
            self.accumulate(x, self.compute(Code[f"{op.kind.upper()}_BACK"], x, a=dy, b=x, **settings))

    def add_into(self, value: Value, code: Code, **fields: Any) -> None:
        """For instructions that can add the gradient so far by themselves."""
        self.gradients[value] = self.compute(code, value, b=self.gradients.get(value), **fields)

    def accumulate(self, value: Value, gradient: Value) -> None:
        if value in self.gradients:
            self.add_into(value, Code.ADD, a=gradient)
        else:
            self.gradients[value] = gradient


def _allocate(instructions: list[dict[str, Any]]) -> tuple[int, int]:
    """Turn values into places. A place is reused once its value is dead, so it stays in the cache."""
    last_use = {
        instruction[name]: i for i, instruction in enumerate(instructions) for name in _OPERANDS if name in instruction
    }
    places: dict[Value, int] = {}
    free: dict[tuple[bool, int], list[int]] = defaultdict(list)
    widths = [0, 0]
    for i, instruction in enumerate(instructions):
        operands = {name: instruction[name] for name in _OPERANDS if name in instruction}
        if out := operands.get("out"):
            vacant = free[out.of_graphs, padded(out.width)]
            if not vacant:
                vacant.append(2 * widths[out.of_graphs] + out.of_graphs)
                widths[out.of_graphs] += padded(out.width)
            places[out] = vacant.pop()
        for name, value in operands.items():
            instruction[name] = places[value]
        for value in dict.fromkeys(operands.values()):
            if last_use[value] == i:
                free[value.of_graphs, padded(value.width)].append(places[value])
    return widths[0], widths[1]
