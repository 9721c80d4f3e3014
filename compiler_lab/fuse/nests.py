"""The fused graph before fusion: a loop nest for each stored value, and a call for each library call and fallback."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compiler_lab.fuse import axes, layout
from compiler_lab.fuse.inline import MOST_MENTIONS, Index, Inliner, Member, viewed_index
from compiler_lab.fuse.layout import Want
from compiler_lab.fuse.steps import Call, FusedGraph, Group, View
from compiler_lab.fuse.storage import is_written_in_parts
from compiler_lab.internals import OpOverload
from compiler_lab.ir import boundary, sizes
from compiler_lab.ir.graph import Graph, Node, Op, TensorType, map_arguments
from compiler_lab.ir.loops import Buffer, axis, stride_along, volume
from compiler_lab.ir.sizes import Atom, Size, hint
from compiler_lab.ir.strides import Strides, channels_last, is_dense, of_pairs, row_major
from compiler_lab.prims import structure as s
from compiler_lab.prims.calls import Extern, preparation
from compiler_lab.prims.products import is_pointwise, scattered_biases, transient
from compiler_lab.prims.reductions import is_unrolled
from compiler_lab.prims.spelling import DTYPES
from compiler_lab.proxy.mode import is_view
from compiler_lab.simplify.simplify import TargetOf

_COPY = Op("copy", boundary.copy_with_strides)


def make_nests(
    graph: Graph, target_of: TargetOf, stored: set[Node], channels_last: set[Node], products: set[Node]
) -> FusedGraph:
    return _Nests(graph, target_of, stored, channels_last, products).fused


def _axes_over(shape: Sequence[Size], reduced: Sequence[int] = ()) -> tuple[Index, list[Atom], list[Atom]]:
    outer: list[Atom] = []
    inner: list[Atom] = []
    index: list[Size] = []
    for dim, size in enumerate(shape):
        family, letter = (inner, "r") if dim in reduced else (outer, "i")
        if size != 1:
            family.append(axis(f"{letter}{len(family)}", size))
        index.append(0 if size == 1 else family[-1].expr)
    return tuple(index), outer, inner


class _Nests:
    def __init__(
        self, graph: Graph, target_of: TargetOf, stored: set[Node], channels_last: set[Node], products: set[Node]
    ) -> None:
        self.fused, self.target_of = FusedGraph(graph, {}, [], [], []), target_of
        self.homes, self.steps, self.channels_last = self.fused.homes, self.fused.steps, channels_last
        biases = scattered_biases(graph, transient(graph, products))
        self.wishes = self._wishes(graph) | {x: Want(row_major(x.type.shape)) for x in biases}
        self.copies: dict[tuple[Node, Want], View] = {}
        self.relaid: dict[tuple[Buffer, Strides], Buffer] = {}  # Copies that only kernels read.
        self.parts: dict[Node, tuple[Call, tuple[int, ...]]] = {}  # Where each call's results are.
        self.handed: dict[Node, Buffer | View] = {}  # What the caller gets for a node.
        self.borrowed: set[Buffer] = set()  # Results of calls that may be views of their operands.
        handlers = {
            boundary.INPUT: self._input,
            boundary.CONSTANT: self._input,
            boundary.GETITEM: self._getitem,
            boundary.RESULT: self._result,
            boundary.SAVE: self._save,
            boundary.ALIAS: self._alias,
            boundary.WRITE_BACK: self._write_back,
            boundary.AS_REAL: self._as_real,
            boundary.AS_COMPLEX: lambda node: None,  # It is made for each reader, who may have to own its memory.
            s.check: self._check,
            s.scatter: self._scatter,
        }
        for node in graph.nodes:
            if node.op in handlers:
                handlers[node.op](node)
            elif isinstance(node.op, Extern) and node not in products:
                self._call(node)
            elif node in stored:
                self._store(node)
        self.fused.outputs = [self.handed.get(x, x.type) if isinstance(x, Node) else x for x in graph.outputs]

    def _wishes(self, graph: Graph) -> dict[Node, Want]:
        """For each node, the layout that would save its first fussy reader a copy."""
        wishes: dict[Node, Want] = {}
        for node in reversed(graph.nodes):
            if isinstance(node.op, Extern):
                wishes.update(zip(node.inputs, layout.wants_of(node, node in self.channels_last), strict=True))
            elif node.op is boundary.RESULT:
                wishes[node.args[0]] = Want(node.type.strides)
            elif node.op is boundary.AS_COMPLEX:
                wishes[node.args[0]] = Want(of_pairs(node.args[1]))
            elif node.op is boundary.WRITE_BACK:
                wishes[node.args[1]] = Want(node.args[0].type.strides)
            elif node.op is s.reshape and node in wishes:
                if wishes[node].accepts(View(None, node.type.shape, row_major(node.type.shape))):  # type: ignore[arg-type]
                    wishes[node.args[0]] = Want(layout.before_a_reshape(node, wishes[node]))
            elif node.op is s.permute and (strides := wishes.get(node, Want()).strides):
                wishes[node.args[0]] = Want(tuple(strides[node.args[1].index(dim)] for dim in range(len(strides))))
            elif is_pointwise(node) and wishes.get(node, Want()).strides:
                # Otherwise one transposed operand would decide the layout of a whole residual stream.
                for operand in node.inputs:
                    wishes.setdefault(operand, wishes[node])
        return wishes

    def _input(self, node: Node) -> None:
        if isinstance(node.type, TensorType):
            buffer = Buffer(node, node.type, "input" if node.op is boundary.INPUT else "constant")
            self.handed[node] = self.homes[node] = buffer

    # Loop nests.

    def _nest(self, member: Member, outer: list[Atom], reduced: list[Atom], want: Want | None = None) -> None:
        """Add a nest. With `want`, its buffer is given a layout now that the reads are known."""
        device = member.node.inputs[0].device if member.role == "check" else member.node.device
        if volume((*outer, *reduced)) == 0:
            return
        body = Inliner(self.homes)
        value = body.perform(member).value
        if member.role == "check" and value.kind == "constant" and value.detail:
            return
        is_on_a_cpu, points = self.target_of(device).language == "cpp", hint(volume(every := (*outer, *reduced)))
        # A CPU transposes quickly only in tiles, which a reduction or a gather does not have.
        # A GPU does, but has no wide loads for the weights of a channels-last stencil.
        if not is_on_a_cpu or reduced or any(read.leaps for read in body.reads):
            misfits = (layout.misfits if is_on_a_cpu else layout.scattered_weights)(body.reads, every, points).items()
            if copies := tuple((x, self._relaid(x, strides)) for x, strides in misfits if self.homes.get(x.node) is x):
                member, body = replace(member, copies=copies), Inliner(self.homes)
                body.perform(member)
        if want and member.buffer:
            strides = layout.following_reads(member.buffer.type.shape, member.at, body.reads, want)
            member.buffer.type = replace(member.buffer.type, strides=strides)
        elements: dict[Buffer, set[Size]] = {}
        for read in body.reads:
            elements.setdefault(read.buffer, set()).add(read.element)
        walks = {read.address for read in layout.walking(body.reads, every, points)} if is_on_a_cpu else set()
        if is_on_a_cpu and member.buffer and member.at == member.index and layout.is_large(member.buffer, points):
            walks.add(member.buffer.address(member.at))
        self.steps.append(
            axes.without_divisions(Group(outer, reduced, [member], device, elements, body.nodes, frozenset(walks)))
        )

    def _relaid(self, buffer: Buffer, strides: Strides) -> Buffer:
        if (buffer, strides) not in self.relaid:
            self.relaid[buffer, strides] = self._copy(buffer.node, Want(strides))
        return self.relaid[buffer, strides]

    def _scratch(self, node: Node, want: Want) -> Buffer:
        return Buffer(node, replace(node.type, strides=want.strides or row_major(node.type.shape)), "scratch")

    def _wish(self, node: Node) -> Want:
        wish = self.wishes.get(node, Want())
        return wish if wish.strides is None or is_dense(node.type.shape, wish.strides) else Want()

    def _store(self, node: Any) -> None:
        want = self._wish(node)
        buffer = self._scratch(node, want)
        if is_written_in_parts(node, self.target_of):
            self._store_parts(node, buffer, want)
        elif node.op is s.reduce and not is_unrolled(node):
            index, outer, reduced = _axes_over(node.args[0].shape, node.args[2])
            at = tuple(i for dim, i in enumerate(index) if dim not in node.args[2])
            self._nest(Member("compute", node, index, buffer, at), outer, reduced, want)
        else:
            index, outer, reduced = _axes_over(node.shape, node.args[2:] if node.op is s.scan else ())
            self._nest(Member("compute", node, index, buffer, index), outer, reduced, want)
        self.homes[node] = buffer

    def _store_parts(self, node: Any, buffer: Buffer, want: Want) -> None:
        parts, dim = node.args
        start: Size = 0
        for part in parts:
            index, outer, _ = _axes_over(part.shape)
            at = (*index[:dim], index[dim] + start, *index[dim + 1 :])
            self._nest(Member("part", part, index, buffer, at), outer, [], want if start == 0 else None)
            if isinstance(last := self.steps[-1] if self.steps else None, Group) and buffer in last.writes:
                last.nodes[node] = None
            start = start + part.shape[dim]

    def _copy(self, node: Any, want: Want) -> Buffer:
        if node.type.dtype not in DTYPES and node in self.homes:  # No kernel takes it, so PyTorch copies it.
            strides = want.strides or row_major(node.shape)
            return self._call_for(node, _COPY, strides, View.whole(self.homes[node]), strides)
        buffer = self._scratch(node, want)
        distinct = [
            size if step != 0 else sizes.minimum(size, 1) for size, step in zip(node.shape, buffer.strides, strict=True)
        ]
        index, outer, _ = _axes_over(distinct)
        self._nest(Member("copy", node, index, buffer, index), outer, [], want)
        return buffer

    def _check(self, node: Node) -> None:
        index, outer, _ = _axes_over(node.args[0].shape)
        self._nest(Member("check", node, index, None, ()), outer, [])

    def _scatter(self, node: Any) -> None:
        base, _, values, _ = node.args
        buffer = self._copy(base, self._wish(node))
        buffer.node = node
        index, outer, _ = _axes_over(values.shape)
        self._nest(Member("scatter", node, index, buffer, ()), outer, [])
        self.homes[node] = buffer

    # Tensors for calls and for the caller.

    def _in_place(self, node: Any) -> View | None:
        """`node` as a view of a buffer, if it is one that strides can describe."""
        at, outer, _ = _axes_over(node.shape)
        base, index = node, at
        while base not in self.homes:
            if base.op not in s.VIEWS or max(map(sizes.axis_mentions, index), default=0) > MOST_MENTIONS:
                return None
            base, index = base.args[0], viewed_index(base, index)
        buffer = self.homes[base]
        if base is node:
            return View.whole(buffer)
        address = buffer.address([0 if size == 1 else i for size, i in zip(base.shape, index, strict=True)])
        found = iter([stride_along(address, atom) for atom in outer])
        strides: list[Any] = [1 if size == 1 else next(found) for size in node.shape]
        if any(stride is None or not sizes.surely_nonnegative(stride) for stride in strides):
            return None
        for dim in reversed(range(node.ndim - 1)):  # Any stride will do for a size of one. This is the usual.
            strides[dim] = strides[dim + 1] * node.shape[dim + 1] if node.shape[dim] == 1 else strides[dim]
        return View(buffer, node.shape, tuple(strides), sizes.substitute(address, dict.fromkeys(outer, 0)))

    def _tensor(self, node: Any, want: Want) -> View:
        view = self._in_place(node)
        if view and want.accepts(view):
            return replace(view, strides=want.strides or view.strides)
        if want == Want(matrix=True) and node.op is s.permute and node.ndim == 2:  # One copy serves both ways round.
            view = self._tensor(node.args[0], want)
            return replace(view, shape=view.shape[::-1], strides=view.strides[::-1])
        if (node, want) not in self.copies and node.op is boundary.CONSTANT and want.strides:  # It is copied just once.
            constant = replace(node, args=(boundary.copy_with_strides(node.args[0], want.strides),))  # type: ignore[arg-type]
            self.copies[node, want] = View.whole(Buffer(constant, replace(node.type, strides=want.strides), "constant"))
        if (node, want) not in self.copies and node.op is boundary.AS_COMPLEX:
            self.copies[node, want] = self._as_complex(node, want, is_owned=False)
        if (node, want) not in self.copies:
            self.copies[node, want] = View.whole(self._copy(node, want))
        return self.copies[node, want]

    def _call(self, node: Node) -> None:
        wants = iter(layout.wants_of(node, node in self.channels_last))

        def operand(value: Any) -> Any:
            return self._tensor(value, next(wants)) if isinstance(value, Node) else value

        call = Call(node, map_arguments(operand, node.args), map_arguments(operand, node.kwargs))
        self.steps.append(call)
        self._part(node, call, ())

    def _call_for(self, node: Node, op: Op, strides: Any, *args: Any) -> Buffer:
        """A call that only prepares memory for a kernel or for the caller. Its result has these strides."""
        type_ = replace(node.type, strides=strides)
        call = Call(replace(node, op=preparation(op), type=type_), args, {})
        self.steps.append(call)
        return call.results.setdefault((), Buffer(node, type_, "library"))

    def _as_real(self, node: Node) -> None:
        whole = self._tensor(node.args[0], Want())
        self.homes[node] = self._call_for(node, node.op, of_pairs(whole.strides), whole)
        self.borrowed.add(self.homes[node])

    def _as_complex(self, node: Node, want: Want, is_owned: bool) -> View:
        strides = node.args[1] if want.strides is None else want.strides
        if is_owned:
            pairs = self._own(node.args[0], Want(of_pairs(strides)), whole=True)
            pairs.buffer.role = "escaping"
        else:
            pairs = self._tensor(node.args[0], Want(of_pairs(strides)))
        return View.whole(self._call_for(node, node.op, strides, pairs, strides))

    def _getitem(self, node: Node) -> None:
        call, path = self.parts[node.args[0]]
        self._part(node, call, (*path, node.args[1]))

    def _part(self, node: Node, call: Call, path: tuple[int, ...]) -> None:
        self.parts[node] = call, path
        if isinstance(node.type, TensorType):
            type_ = node.type
            if call.node in self.channels_last and len(type_.shape) > 1:
                type_ = replace(type_, strides=channels_last(type_.shape))
            self.homes[node] = call.results[path] = Buffer(node, type_, "library")
            if isinstance(target := call.node.op.target, OpOverload) and is_view(target):
                self.borrowed.add(call.results[path])

    def _own(self, node: Any, want: Want, whole: bool) -> View:
        """`node` in memory that no input and no other output shares."""
        if node.op is boundary.AS_COMPLEX:
            return self._as_complex(node, want, is_owned=True)
        view = self._in_place(node)
        if view and want.accepts(view) and view.buffer.role in ("scratch", "library"):
            covers = view.offset == 0 and view.buffer.type.reach == replace(node.type, strides=view.strides).reach
            if view.buffer not in self.borrowed and (covers or not whole):
                return replace(view, strides=want.strides or view.strides)
        return View.whole(self._copy(node, want))

    def _result(self, node: Node) -> None:
        view = self._own(node.args[0], Want(node.type.strides), whole=True)
        view.buffer.role = "escaping"
        self.handed[node] = view.buffer if view == View.whole(view.buffer) else view

    def _save(self, node: Node) -> None:
        view = self._own(node.args[0], Want(), whole=True)
        view.buffer.role = "saved"
        self.handed[node] = view.buffer if view == View.whole(view.buffer) else view

    def _alias(self, node: Node) -> None:
        base, shape, strides, offset = node.args[:4]
        handed = self.handed[base]
        self.handed[node] = View(handed if isinstance(handed, Buffer) else handed.buffer, shape, strides, offset)

    def _write_back(self, node: Node) -> None:
        target, value = node.args
        want = Want(target.type.strides) if target.type.is_dense else Want()
        self.fused.write_backs.append((self.homes[target], self._own(value, want, whole=False), node))
