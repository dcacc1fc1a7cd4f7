"""Our ops under jit_compile=True: a custom call in a StableHLO module."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ringreduce.tensorflow import _kernels, internals, ops
from ringreduce.tensorflow.buffers import NAMES
from ringreduce.tensorflow.spec import Spec

_TARGET = "ringreduce"
_MODULE_VERSION = 9
_ELEMENTS = {"bool": "i1", "bfloat16": "bf16", "complex64": "complex<f32>", "complex128": "complex<f64>"}


def apply(spec: Spec, inputs: Sequence[Any], templates: Sequence[Any]) -> list[Any]:
    """The results have the dtypes and shapes of the templates."""
    _register()
    if any(each.shape.rank is None for each in inputs):
        raise ValueError(
            f"{spec.kind} under jit_compile=True needs to know how many dimensions its tensors have. "
            "Use tf.ensure_shape(), with None for unknown sizes."
        )
    # XLA orders calls only by their data, so each reads and writes one variable.
    graph, token = tf.compat.v1.get_default_graph(), _token()
    with tf.control_dependencies(getattr(graph, "ringreduce_last", [])):
        before = token.read_value()
    arguments, templates = [*inputs, before], [*templates, before]
    static = all(each.shape.is_fully_defined() for each in (*arguments, *templates))
    *results, after = internals.call_module(
        list(map(tf.stop_gradient, arguments if static else arguments + templates)),
        version=_MODULE_VERSION,
        module=_module(ops.located(spec), arguments, templates, static),
        Tout=[each.dtype for each in templates],
        Sout=[each.shape for each in templates],
        platforms=["CPU"],
        disabled_checks=["platform"],
    )
    graph.ringreduce_last = [token.assign(tf.stop_gradient(after), read_value=False)]
    return list(map(tf.stop_gradient, results))


@functools.cache
def _register() -> None:
    try:
        _kernels.register_with_xla(os.path.join(internals.DIRECTORY, "libtensorflow_cc.so.2"), _TARGET)
    except RuntimeError as error:
        raise NotImplementedError(
            f"ringreduce's ops cannot be compiled by the XLA of TensorFlow {tf.__version__}: {error}. "
            "Pass jit_compile=False to tf.function or model.compile(), or use TensorFlow 2.21 or 2.22."
        ) from None


def _token() -> Any:
    with tf.init_scope():
        owner = _token if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        if "ringreduce_token" not in vars(owner):
            vars(owner)["ringreduce_token"] = tf.Variable(0.0, trainable=False, name="ringreduce_token")
        return vars(owner)["ringreduce_token"]


def _module(spec: Spec, arguments: Sequence[Any], templates: Sequence[Any], static: bool) -> str:
    """Unless all shapes are static, the module also takes the templates, and reads its shapes from them."""
    operands = {f"%argument{index}": _type(each) for index, each in enumerate(arguments)}
    parameters, ranks = dict(operands), [each.shape.rank for each in arguments]
    text = "".join(f"\\{byte:02X}" for byte in spec.encode().encode())
    attributes = ["api_version = 4 : i32", "has_side_effect = true", f'backend_config = {{spec = "{text}"}}']
    lines: list[str] = []
    if not static:
        places = list(range(len(arguments), len(arguments) + len(templates)))
        attributes.append(f"indices_of_shape_operands = dense<{places}> : tensor<{len(places)}xi64>")
        for index, template in enumerate(templates):
            parameters[f"%template{index}"] = _type(template)
            operands[f"%shape{index}"] = f"tensor<{template.shape.rank}xi32>"
            ranks.append(1)
            lines += _shape_of(index, template)
    attributes.append(f"operand_layouts = {_c_order(ranks)}")
    attributes.append(f"result_layouts = {_c_order([each.shape.rank for each in templates])}")
    results = ", ".join(f"%result{index}" for index in range(len(templates)))
    types = ", ".join(map(_type, templates))
    return "\n".join(
        [
            f"module attributes {{jax.uses_shape_polymorphism = {str(not static).lower()}}} {{",
            f"func.func public @main({', '.join(map(': '.join, parameters.items()))}) -> ({types}) {{",
            *lines,
            f"{results} = stablehlo.custom_call @{_TARGET}({', '.join(operands)})",
            f"  {{{', '.join(attributes)}}} : ({', '.join(operands.values())}) -> ({types})",
            f"return {results} : {types}",
            "}}",
        ]
    )


def _shape_of(index: int, template: Any) -> list[str]:
    axes = range(template.shape.rank)
    if not axes:
        return [f"%shape{index} = stablehlo.constant dense<> : tensor<0xi32>"]
    lines = []
    for axis in axes:
        lines += [
            f"%size{index}_{axis} = stablehlo.get_dimension_size %template{index}, dim = {axis}"
            f" : ({_type(template)}) -> tensor<i32>",
            f"%part{index}_{axis} = stablehlo.reshape %size{index}_{axis} : (tensor<i32>) -> tensor<1xi32>",
        ]
    parts, types = (
        ", ".join(f"%part{index}_{axis}" for axis in axes),
        ", ".join(["tensor<1xi32>"] * len(axes)),
    )
    return [
        *lines,
        f"%shape{index} = stablehlo.concatenate {parts}, dim = 0 : ({types}) -> tensor<{len(axes)}xi32>",
    ]


def _type(tensor: Any) -> str:
    name = NAMES[tensor.dtype]
    element = _ELEMENTS.get(name) or name.replace("float", "f").replace("int", "i")
    return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in tensor.shape)}{element}>"


def _c_order(ranks: Sequence[int]) -> str:
    layouts = (f"dense<{list(reversed(range(rank))) or ''}> : tensor<{rank}xindex>" for rank in ranks)
    return f"[{', '.join(layouts)}]"
