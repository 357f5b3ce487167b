"""Restates `tiled_product` as linalg ops, so that stored MLIR compiles for any device.

The saved programs and call logs of 8c2b06c and c86580c hold that CPU kernel with no portable form.
"""

from __future__ import annotations

import math
from typing import Any

from explorer.compiler import listing
from explorer.compiler.mlir_tools import IREE, bindings

_GEOMETRY = "explorer.product"


def as_linalg(text: str) -> str:
    if _GEOMETRY not in text:
        return text
    ir, module = bindings(), IREE.parse(text)
    geometries = {}
    with module.context:
        for top in listing.children(module.operation):
            kernels = (x for x in listing.descendants(top) if _GEOMETRY in x.attributes)
            if (kernel := next(kernels, None)) is not None:
                geometries[listing.symbol_of(top)] = top, kernel.attributes[_GEOMETRY]
        launches = [x for x in listing.descendants(module.operation) if x.name == "flow.dispatch"]
        for number, launch in enumerate(launches):
            _, geometry = geometries[launch.attributes["entry_points"][0].value[0]]
            name, operands = f"product_{number}", list(launch.operands)
            function = _tiled_product(name, geometry, *(x.type for x in (*operands, launch.result)))
            module.body.append(ir.Operation.parse(function))
            with ir.InsertionPoint(launch), launch.location:
                callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
                call = ir.Operation.create("func.call", [launch.result.type], operands, callee)
            launch.result.replace_all_uses_with(call.result)
            launch.erase()
        for executable, _ in geometries.values():
            executable.erase()
        return module.operation.get_asm(enable_debug_info=True)


def _tiled_product(name: str, geometry: Any, weights: Any, data: Any, result: Any) -> str:
    """Returns the kernel's sum as a gather and the plain matmul that every device compiles
    well. Places that the kernel leaves unwritten get any value."""
    groups, channels, plane, height = (
        geometry[key].value for key in ("groups", "channels", "plane", "height")
    )
    across = [offset.value for offset in geometry["across"]]
    images, panels, rows, places = result.shape
    batch, length = images // groups, math.prod(data.shape)
    depth, columns = channels * height * len(across), batch * panels * places
    flat, table = _tensor(length), f"tensor<{len(across)}xi32>"
    windows = _tensor(groups, channels, height, len(across), batch, panels, places)
    left, right = _tensor(groups, rows, depth), _tensor(groups, depth, columns)
    sums, by_group = _tensor(groups, rows, columns), _tensor(groups, rows, batch, panels, places)
    by_image = _tensor(batch, groups, panels, rows, places)
    loops = ("group", "channel", "i", "j", "image", "panel", "place")
    every = ", ".join(loops)
    kinds = ", ".join(['"parallel"'] * len(loops))
    indices = "\n".join(f"%{loop} = linalg.index {n} : index" for n, loop in enumerate(loops))
    slab = f"(n * {groups} + g) * {panels} + panel"
    return f"""
func.func private @{name}(%weights: {weights}, %data: {data}) -> {result} {{
  %flat = flow.tensor.reshape %data : {data} -> {flat}
  %across = arith.constant dense<{across}> : {table}
  %room = tensor.empty() : {windows}
  %windows = linalg.generic {{
      indexing_maps = [affine_map<({every}) -> (j)>, affine_map<({every}) -> ({every})>],
      iterator_types = [{kinds}]}} ins(%across : {table}) outs(%room : {windows}) {{
  ^bb0(%step: i32, %unused: f32):
    {indices}
    %down = affine.apply {geometry["down"]}(%i)
    %over = arith.index_cast %step : i32 to index
    %at = affine.min affine_map<(n, g, panel, c, place, down, over) ->
        ((({slab}) * {channels} + c) * {plane} + place + down + over, {length - 1})>
        (%image, %group, %panel, %channel, %place, %down, %over)
    %datum = tensor.extract %flat[%at] : {flat}
    linalg.yield %datum : f32
  }} -> {windows}
  %left = flow.tensor.reshape %weights : {weights} -> {left}
  %right = flow.tensor.reshape %windows : {windows} -> {right}
  %zeros = arith.constant dense<0.0> : {sums}
  %sums = linalg.batch_matmul ins(%left, %right : {left}, {right}) outs(%zeros : {sums}) -> {sums}
  %by_group = flow.tensor.reshape %sums : {sums} -> {by_group}
  %more_room = tensor.empty() : {by_image}
  %by_image = linalg.transpose ins(%by_group : {by_group}) outs(%more_room : {by_image})
      permutation = [2, 0, 3, 1, 4]
  %result = flow.tensor.reshape %by_image : {by_image} -> {result}
  return %result : {result}
}}"""


def _tensor(*shape: int) -> str:
    return f"tensor<{'x'.join(map(str, shape))}xf32>"
