"""Restates our tiled CPU kernel as a linalg op, so that stored MLIR compiles for any device."""

from __future__ import annotations

import math
from typing import Any

from explorer.compiler import listing

_GEOMETRY = "explorer.product"


def without_cpu_kernels(text: str) -> str:
    if _GEOMETRY not in text:
        return text
    ir, module = listing.bindings(), listing.parse(text)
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
            function = _function(name, geometry, *(x.type for x in (*operands, launch.result)))
            module.body.append(ir.Operation.parse(function))
            with ir.InsertionPoint(launch), launch.location:
                callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
                call = ir.Operation.create("func.call", [launch.result.type], operands, callee)
            launch.result.replace_all_uses_with(call.result)
            launch.erase()
        for executable, _ in geometries.values():
            executable.erase()
        return module.operation.get_asm(enable_debug_info=True)


def _function(name: str, geometry: Any, weights: Any, data: Any, result: Any) -> str:
    """The sum in lowering/tiled_product.py. Places that it leaves unwritten get any value."""
    groups, channels, plane, height = (
        geometry[key].value for key in ("groups", "channels", "plane", "height")
    )
    across = [offset.value for offset in geometry["across"]]
    images, panels, rows, places = result.shape
    length = math.prod(data.shape)
    filters = f"tensor<{groups}x{rows}x{channels}x{height}x{len(across)}xf32>"
    flat, table = f"tensor<{length}xf32>", f"tensor<{len(across)}xi32>"
    sums = f"tensor<{images // groups}x{groups}x{panels}x{rows}x{places}xf32>"
    loops = ("image", "group", "panel", "row", "place", "channel", "i", "j")
    maps = (
        f"affine_map<({', '.join(loops)}) -> ({indices})>"
        for indices in ("group, row, channel, i, j", "j", "image, group, panel, row, place")
    )
    kinds = ", ".join(['"parallel"'] * 5 + ['"reduction"'] * 3)
    indices = "\n".join(f"%{loop} = linalg.index {n} : index" for n, loop in enumerate(loops))
    slab = f"(n * {groups} + g) * {panels} + panel"
    return f"""
func.func private @{name}(%weights: {weights}, %data: {data}) -> {result} {{
  %filters = flow.tensor.reshape %weights : {weights} -> {filters}
  %flat = flow.tensor.reshape %data : {data} -> {flat}
  %across = arith.constant dense<{across}> : {table}
  %zeros = arith.constant dense<0.0> : {sums}
  %sums = linalg.generic {{indexing_maps = [{", ".join(maps)}], iterator_types = [{kinds}]}}
      ins(%filters, %across : {filters}, {table}) outs(%zeros : {sums}) {{
  ^bb0(%weight: f32, %step: i32, %sum: f32):
    {indices}
    %down = affine.apply {geometry["down"]}(%i)
    %right = arith.index_cast %step : i32 to index
    %at = affine.min affine_map<(n, g, panel, c, place, down, right) ->
        ((({slab}) * {channels} + c) * {plane} + place + down + right, {length - 1})>
        (%image, %group, %panel, %channel, %place, %down, %right)
    %datum = tensor.extract %flat[%at] : {flat}
    %product = arith.mulf %weight, %datum : f32
    %more = arith.addf %sum, %product : f32
    linalg.yield %more : f32
  }} -> {sums}
  %result = flow.tensor.reshape %sums : {sums} -> {result}
  return %result : {result}
}}"""
