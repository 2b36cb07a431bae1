"""Spares Triton's interpreter work that changes no result. The names that it replaces are private to Triton."""

import operator
from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    _skip_unused_overflow_checks()
    _patch_the_language_once_for_each_launch()
    _remember_numpy_types()
    _remember_shapes()


def _skip_unused_overflow_checks():
    """It repeats each 32-bit operation in 64 bits for an assertion, which it then drops unless `debug` is set."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_for_each_launch():
    """It searches all of `triton.language` for builtins to replace, at every call of a device function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @cache
    def languages_of(function):
        return frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)

    def patch_once(function):
        if languages_of(function) in patched:
            return None
        patched.add(languages_of(function))
        return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()  # the last launch has undone its patches
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_numpy_types():
    """It builds its table of types again for every operation."""
    look_up, by_name = interpreter._get_np_dtype, cache(lambda name: look_up(tl.dtype(name)))
    interpreter._get_np_dtype = lambda dtype: by_name(dtype.name) if type(dtype) is tl.dtype else look_up(dtype)


def _remember_shapes():
    """Every operation builds a type and a tensor, and most of its time goes into checking and wrapping their shapes."""
    build_type, build_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def new_type(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in types:
            build_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def new_tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type)

    tl.block_type.__init__, tl.tensor.__init__ = new_type, new_tensor
