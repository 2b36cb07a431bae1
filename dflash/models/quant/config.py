"""Reads `quantization_config`. It refuses what cannot run, and foretells each module's format for `dflash plan`.

When the weights load, a module's tensors decide its format: published lists of skipped modules are often wrong.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from dflash.checks import is_integer
from dflash.errors import CheckpointError
from dflash.ops.quant_weight import TILE


class Scheme(NamedTuple):
    """How one matrix is quantised."""

    encoding: str  # fp8, int4 or fp4
    group: int = 0  # the inputs that share a scale; 0 for a whole row
    block_rows: int = 1  # the outputs that share it, if there is a group
    asymmetric: bool = False
    fp8_inputs: bool = False  # activations may be rounded to FP8 too


FP8_BLOCKS = Scheme("fp8", TILE, TILE, fp8_inputs=True)
FP8_ROWS = Scheme("fp8", fp8_inputs=True)
NVFP4 = Scheme("fp4", 16)

# Where some quantisers write what others put into config.json, with the method that each file stands for.
SIDE_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}
UNDECLARED = "none"  # the method of quantised tensors that no config speaks of

Rule = tuple[re.Pattern[str], Scheme | None]  # for the modules whose names match from their start

_LAYERS = re.compile(r".*\blayers\.")
_LINEAR = re.compile(r"(?!.*embed_tokens$)")
_HEAD = re.compile("lm_head$")
NARROW_GATES = re.compile(r".*\.in_proj_[ab]$")  # DeltaNet's, with a row for each head
_GPTQ_VERSION_KEYS = ("checkpoint_format", "format")
_SUPPORTED = "block FP8, compressed-tensors (FP8, int4, NVFP4), ModelOpt (FP8, NVFP4), and 4-bit AWQ and GPTQ"


@dataclass(frozen=True)
class Quantization:
    method: str
    rules: tuple[Rule, ...] = ()  # the first that matches holds
    zero_offset: int = 1  # what GPTQ took from its zero points before storing them

    def scheme_of(self, module: str) -> Scheme | None:
        """`module` is a name in a text-only checkpoint. A config may use that, or the multimodal wrapper's."""
        wrapped = re.sub(r"^model\.", "model.language_model.", module)
        return next((scheme for pattern, scheme in self.rules if pattern.match(module) or pattern.match(wrapped)), None)


class _Keys:
    """An object in the config. A value that is not supported is refused with its key."""

    def __init__(self, keys: Any, path: str, label: str, file: str = "config.json") -> None:
        self.path, self.label, self.file = path, label, file
        if not isinstance(keys, dict):
            raise CheckpointError(f"{label}: {path} in {file} must be an object")
        self.keys: dict[str, Any] = keys

    def _path_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def refuse(self, key: str, supported: str) -> NoReturn:
        found = repr(self.keys[key])[:80] if key in self.keys else "missing"
        raise CheckpointError(
            f"{self.label} has quantised weights that this engine cannot run: "
            f"{self._path_of(key)} in {self.file} is {found}; {supported}"
        )

    def choice(self, key: str, *allowed: Any, needed: bool = False) -> Any:
        """The first that is allowed is the default. Case does not count."""
        value = self.keys.get(key)
        value = value.lower() if isinstance(value, str) else value
        if value is None and not needed:
            return allowed[0]
        if value not in allowed:
            self.refuse(key, f"it must be {' or '.join(map(repr, allowed))}")
        return allowed[allowed.index(value)]

    def unset(self, *keys: str) -> None:
        for key in keys:
            if self.keys.get(key):
                self.refuse(key, "that is not supported")

    def group(self, key: str, default: int | None = None) -> int:
        value: Any = self.keys.get(key, default)
        if not is_integer(value) or not (value == -1 or value > 0):
            self.refuse(key, "it must be a positive whole number, or -1 for a whole row")
        return max(0, value)

    def block(self, key: str) -> Scheme:
        sizes = self.keys.get(key)
        if not (isinstance(sizes, list) and len(sizes) == 2 and all(is_integer(n) and n > 0 for n in sizes)):
            self.refuse(key, "it must be two positive whole numbers")
        return FP8_BLOCKS._replace(block_rows=sizes[0], group=sizes[1])

    def names(self, *keys: str) -> list[str]:
        for key in keys:
            names = self.keys.get(key) or []
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                self.refuse(key, "it must be a list of names")
        return [name for key in keys for name in self.keys.get(key) or []]

    def inner(self, key: str) -> "_Keys":
        return _Keys(self.keys.get(key) or {}, self._path_of(key), self.label, self.file)

    def entries(self, key: str) -> list[tuple[str, "_Keys"]]:
        own = self.inner(key)
        return [(name, own.inner(name)) for name in own.keys]

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise CheckpointError(
                f"{self.label}: {self.path or 'a key'} in {self.file} has the bad pattern {text!r}: {error}"
            ) from None


def read_quantization(config: dict[str, Any], label: str) -> Quantization | None:
    """Takes a whole `config.json`. A multimodal one may have the key at its top or under `text_config`."""
    text = config.get("text_config")
    holders = [config, text] if isinstance(text, dict) else [config]
    given = next(
        (own[key] for own in holders for key in ("quantization_config", "compression_config") if own.get(key)), None
    )
    if given is None:
        if config.get("quantization"):
            raise CheckpointError(f"{label} has quantised weights in MLX's format; supported are {_SUPPORTED}")
        return None
    return _read(_Keys(given, "quantization_config", label))


def from_side_file(content: dict[str, Any], file: str, label: str) -> dict[str, Any] | None:
    """Checks one of `SIDE_FILES`, and returns it as a `quantization_config`. ModelOpt may quantise K/V alone."""
    keys = _Keys({"quant_method": SIDE_FILES[file]} | content, "", label, file)
    if keys.inner("quantization").keys.get("quant_algo", True) is None:
        return None
    _read(keys)
    return keys.keys


def _read(keys: _Keys) -> Quantization:
    method = str(keys.keys.get("quant_method", "modelopt" if "quant_algo" in keys.keys else None)).lower()
    if method not in _METHODS:
        keys.refuse("quant_method", f"supported are {_SUPPORTED}")
    is_v2 = method == "gptq" and "gptq_v2" in [keys.choice(key, "gptq", "gptq_v2") for key in _GPTQ_VERSION_KEYS]
    return Quantization(method, tuple(_METHODS[method](keys)), zero_offset=0 if is_v2 else 1)


def _any_of(names: Iterable[str], before: str = "", after: str = r"(\.|$)") -> re.Pattern[str]:
    """Matches these modules and those inside them. A `*` stands for any text."""
    alternatives = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
    return re.compile(f"{before}({alternatives or '(?!)'}){after}")


def _fp8(keys: _Keys) -> list[Rule]:
    keys.choice("fmt", "e4m3")
    keys.choice("scale_fmt", "float")
    keys.choice("activation_scheme", "dynamic", "static")
    scheme = FP8_ROWS if keys.keys.get("weight_block_size") is None else keys.block("weight_block_size")
    skipped = _any_of(keys.names("modules_to_not_convert", "ignored_layers"), before=r"(.*\.)?")
    return [(skipped, None), (NARROW_GATES, None), (_LAYERS, scheme)]


def _awq(keys: _Keys) -> list[Rule]:
    for key in ("bits", "w_bit"):
        keys.choice(key, 4)
    for key in ("version", "format"):
        keys.choice(key, "gemm")
    keys.choice("zero_point", True, False)
    scheme = Scheme("int4", keys.group("group_size", 128), asymmetric=True)
    return [(_any_of(keys.names("modules_to_not_convert"), before=".*", after=""), None), (_LAYERS, scheme)]


def _gptq(keys: _Keys) -> list[Rule]:
    keys.choice("pack_dtype", "int32")
    keys.unset("is_marlin_format", "rotation", "adapter")

    def scheme_of(own: _Keys) -> Scheme:
        own.choice("bits", 4)
        group = own.group("group_size", 128)
        if own.choice("desc_act", False, True) and group and not own.keys.get("static_groups"):
            own.refuse("desc_act", "groups in the order of the activations are not supported")
        return Scheme("int4", group, asymmetric=not own.choice("sym", True, False))

    usual = scheme_of(keys)
    rules: list[Rule] = [(_HEAD, usual if keys.keys.get("lm_head") else None), (_any_of(["*embed_tokens"]), None)]
    for text, own in keys.entries("dynamic"):
        scheme = (
            None if text.startswith("-:") else scheme_of(_Keys(keys.keys | own.keys, own.path, own.label, own.file))
        )
        rules.append((keys.pattern(text.removeprefix("-:").removeprefix("+:")), scheme))
    return [*rules, (_any_of(keys.names("modules_to_not_convert"), before=".*", after=""), None), (_LAYERS, usual)]


def _compressed_tensors(keys: _Keys) -> list[Rule]:
    """As in that library, a module's own name comes before a pattern, and a pattern before a class."""
    if keys.inner("sparsity_config").keys.get("format", "dense") != "dense":
        keys.refuse("sparsity_config", "sparse weights are not supported")
    keys.unset("transform_config")
    keys.choice("quantization_status", "compressed")
    keys.choice("format", *_COMPRESSED_FORMATS)
    targets = [
        (target, _group_scheme(own)) for _, own in keys.entries("config_groups") for target in own.names("targets")
    ]
    targets.sort(key=lambda entry: (entry[0] == "Linear", entry[0].startswith("re:"), entry[0]))
    rules: list[Rule] = []
    for entries in ([(name, None) for name in keys.names("ignore")], targets):
        for scheme in dict.fromkeys(scheme for _, scheme in entries):
            names = [name for name, own in entries if own == scheme and not name.startswith("re:")]
            rules.append((_any_of(names), scheme))
        rules += [(keys.pattern(name[3:]), scheme) for name, scheme in entries if name.startswith("re:")]
        rules += [(_LINEAR, scheme) for name, scheme in entries if name == "Linear"]
    return rules


_COMPRESSED_FORMATS = (
    "mixed-precision",
    "pack-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
)


def _group_scheme(group: _Keys) -> Scheme:
    group.choice("format", *_COMPRESSED_FORMATS)
    weights = group.inner("weights")
    if weights.choice("type", "int", "float") == "int":
        weights.choice("num_bits", 4, needed=True)
        weights.choice("actorder", False, "weight", "static")
        by_group = weights.choice("strategy", "group", "channel") == "group"
        size = weights.group("group_size") if by_group else 0
        return Scheme("int4", size, asymmetric=not weights.choice("symmetric", True, False))
    weights.choice("symmetric", True)
    if weights.choice("num_bits", 8, 4) == 4:
        weights.choice("group_size", 16, needed=True)
        return NVFP4
    by_block = weights.choice("strategy", "tensor", "channel", "block") == "block"
    scheme = weights.block("block_structure") if by_block else FP8_ROWS
    return scheme._replace(fp8_inputs=bool(group.keys.get("input_activations")))


_MODELOPT = {"fp8": FP8_ROWS, "fp8_per_channel_per_token": FP8_ROWS, "nvfp4": NVFP4, "w4a16_nvfp4": NVFP4}


def _modelopt(keys: _Keys) -> list[Rule]:
    keys = keys.inner("quantization") if "quantization" in keys.keys else keys
    algorithm = keys.choice("quant_algo", *_MODELOPT, "mixed_precision", needed=True)
    skipped = _any_of(keys.names("ignore", "exclude_modules"), before=r"(.*\.)?")
    if algorithm in _MODELOPT:
        return [(skipped, None), (_LINEAR, _MODELOPT[algorithm])]
    layers = {name: own.choice("quant_algo", *_MODELOPT, needed=True) for name, own in keys.entries("quantized_layers")}
    return [(_any_of(name for name in layers if layers[name] == own), scheme) for own, scheme in _MODELOPT.items()]


_METHODS = {"fp8": _fp8, "awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}


def on_loading(module: str) -> Scheme | None:
    """Returns what `quantization="fp8"` makes of a 16-bit matrix: the same as in Qwen's own FP8 releases."""
    return FP8_BLOCKS if _LAYERS.match(module) and not NARROW_GATES.match(module) else None
