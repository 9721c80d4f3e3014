"""What a call is for, judged by what is called and whether it is given tensors."""

from __future__ import annotations

import builtins
import functools
import inspect
from enum import Enum, auto
from types import FunctionType, MethodType
from typing import Any

import torch

from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.interpreting.values import words
from compiler_lab.notebook.guesses import Guess, Kind, attribute, known


class Purpose(Enum):
    MODEL = auto()  # Runs a module, or a function of tensors.
    OPERATION = auto()  # One tensor operation.
    FACTORY = auto()  # Makes an input, as `torch.randn` does.
    MOVE = auto()  # Moves or prepares a tensor, as `.to(device)` does.
    READ = auto()  # Takes values out of a tensor.
    OUTPUT = auto()  # Prints.
    SET_UP = auto()  # Builds, loads, fetches or plots.
    TRAINING = auto()  # A backward pass or an optimizer's step.
    CONTAINER = auto()  # Hands its arguments on, as `list` does.
    DRIVER = auto()  # Something that both sets up and runs a model. See `drivers.py`.
    USERS = auto()  # One of the user's functions. Its body must be read.
    NEUTRAL = auto()


_FACTORIES = words(
    "arange as_tensor asarray empty empty_strided eye from_numpy frombuffer full linspace logspace normal ones rand "
    "randint randn randperm scalar_tensor tensor tril_indices triu_indices zeros hann_window hamming_window"
)
_TENSOR_METHODS = {
    **dict.fromkeys(words("to cuda cpu pin_memory requires_grad_ detach share_memory_"), Purpose.MOVE),
    **dict.fromkeys(words("item tolist numpy"), Purpose.READ),
    **dict.fromkeys(words("size dim numel stride element_size data_ptr allclose equal append"), Purpose.NEUTRAL),
    **dict.fromkeys(words("items keys values get pop"), Purpose.CONTAINER),
    **dict.fromkeys(words("register_hook retain_grad"), Purpose.SET_UP),
    "backward": Purpose.TRAINING,
}
# On an input that is being built, these are still part of building it.
_SHAPING = words(
    "view reshape unsqueeze squeeze flatten t transpose permute expand repeat contiguous clone "
    "float double half bfloat16 long int bool type uniform_ normal_ random_ fill_ zero_"
)
_LISTS_WEIGHTS = words("parameters named_parameters")  # As set-up, their generator would come from outside, and break.
_BUILTINS = {
    **dict.fromkeys(words("next iter open input eval exec locals globals vars dir help breakpoint"), Purpose.SET_UP),
    **dict.fromkeys(words("list tuple dict zip enumerate reversed sorted map getattr"), Purpose.CONTAINER),
    "print": Purpose.OUTPUT,
}
_SET_UP_PACKAGES = (
    *words("IPython PIL compiler_lab copy datasets logging matplotlib pandas pickle plotly safetensors seaborn tqdm"),
    *words("timm.data tokenizers torchvision.io torchvision.transforms torchvision.utils wandb"),
    *(f"transformers.{part}" for part in ("tokenization", "processing", "image_processing", "feature", "pipelines")),
    *(f"torch.{part}" for part in ("backends", "cuda", "distributed", "hub", "jit", "nn.init", "nn.utils", "optim")),
    *(f"torch.{part}" for part in ("profiler", "random", "serialization", "testing", "utils")),
)


def method_purpose(receiver: Guess, name: str, arguments: list[Guess]) -> Purpose:
    """Of a method of a tensor."""
    if receiver.kind is Kind.FRESH and name in _SHAPING:
        return Purpose.MOVE
    casts = name == "to" and arguments and all(isinstance(argument.value, torch.dtype) for argument in arguments)
    if casts and receiver.kind is not Kind.FRESH:
        return Purpose.OPERATION
    return Purpose.NEUTRAL if name.startswith("is_") else _TENSOR_METHODS.get(name, Purpose.OPERATION)


def purpose(callee: Guess, arguments: list[Guess]) -> Purpose:
    tensors = any(argument.has_tensors for argument in arguments)
    inputs = tensors or any(argument.kind is Kind.BUILT for argument in arguments)  # Such as `next(loader)`.
    if callee.kind is not Kind.OBJECT:
        return Purpose.MODEL if inputs else Purpose.SET_UP if callee.kind is Kind.BUILT else Purpose.NEUTRAL
    function = unwrapped(callee.value)
    name, package = _name_and_package(function)
    owner = function.__self__ if isinstance(function, MethodType) else None
    if name in ("graph_break", "zero_grad") or (isinstance(owner, torch.nn.Module) and name in _LISTS_WEIGHTS):
        return Purpose.NEUTRAL
    is_autograd = package == "torch.autograd" and name in ("backward", "grad")
    if is_autograd or name.startswith("clip_grad_") or (name == "step" and isinstance(owner, torch.optim.Optimizer)):
        return Purpose.TRAINING
    if package == "torch.utils.checkpoint" and name.startswith("checkpoint"):
        return Purpose.MODEL
    if isinstance(function, torch.nn.Module):
        prepares = package.startswith(("torchvision.transforms", "timm.data")) and not tensors
        return Purpose.SET_UP if prepares else Purpose.MODEL
    if isinstance(owner, torch.nn.Module) and (name in ("forward", "__call__") or not hasattr(torch.nn.Module, name)):
        return Purpose.MODEL if inputs else Purpose.USERS if _is_users(function) else Purpose.SET_UP
    if not _is_users(function) and model_behind(function) is not None:
        return Purpose.DRIVER
    if package.startswith(_SET_UP_PACKAGES) or isinstance(owner, torch.nn.Module) or _is_tokenizer(owner or function):
        return Purpose.SET_UP
    if getattr(builtins, name, None) is function:
        computes = tensors and name in ("abs", "max", "min", "pow", "sum")
        return Purpose.OPERATION if computes else _BUILTINS.get(name, Purpose.NEUTRAL)
    if isinstance(function, type) and hasattr(function, "__enter__"):  # Such as `torch.no_grad`.
        return Purpose.NEUTRAL
    if isinstance(function, type):
        return _class_purpose(function, tensors)
    if _is_users(function):
        return Purpose.USERS
    if package.partition(".")[0] == "torch":
        return _torch_purpose(function, name, tensors)
    if package.partition(".")[0] in ("builtins", "math", "numpy") and (
        tensors or not package.startswith("numpy") or any(argument.kind is Kind.DATA for argument in arguments)
    ):
        return Purpose.NEUTRAL
    return Purpose.MODEL if tensors else Purpose.SET_UP


def unwrapped(function: Any) -> Any:
    """The function inside any decorators, partials and compiled wrappers."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, MethodType):
        return MethodType(unwrapped(function.__func__), function.__self__)
    if isinstance(function, FunctionType) or "__wrapped__" in getattr(function, "__dict__", ()):
        return function if isinstance(function, torch.nn.Module) else inspect.unwrap(function)
    return function


def model_behind(function: Any) -> torch.nn.Module | None:
    """The model that a library's trainer or pipeline holds, given it or one of its methods."""
    owner = function.__self__ if isinstance(function, MethodType) else function
    model = None if isinstance(owner, torch.nn.Module | type) else attribute(known(owner), "model").value
    return model if isinstance(model, torch.nn.Module) else None


def _class_purpose(cls: type, tensors: bool) -> Purpose:
    if issubclass(cls, torch.nn.Module | torch.nn.Parameter | torch.optim.Optimizer | torch.utils.data.Dataset):
        return Purpose.SET_UP
    if issubclass(cls, torch.Tensor) or cls.__name__.endswith("Tensor"):
        return Purpose.FACTORY
    return Purpose.CONTAINER if tensors else Purpose.SET_UP


def _torch_purpose(function: Any, name: str, tensors: bool) -> Purpose:
    if name in _FACTORIES or name.endswith("_like"):
        return Purpose.FACTORY
    if name.startswith("is_") or name in ("allclose", "equal", "numel"):
        return Purpose.NEUTRAL
    is_operator = inspect.isbuiltin(function) and not name.startswith(("set_", "get_", "_"))
    return Purpose.OPERATION if tensors or is_operator else Purpose.SET_UP


def _name_and_package(function: Any) -> tuple[str, str]:
    """A callable object goes by its class, and a method of a built-in type by that type."""
    described = function if inspect.isroutine(function) or isinstance(function, type) else type(function)
    owner = getattr(described, "__objclass__", None) or type(getattr(described, "__self__", None))
    return getattr(described, "__name__", ""), getattr(described, "__module__", None) or owner.__module__


def _is_users(function: Any) -> bool:
    code = getattr(function, "__code__", None) if isinstance(function, FunctionType | MethodType) else None
    return code is not None and not is_library(code.co_filename)


def _is_tokenizer(value: Any) -> bool:
    return type(value).__name__.removesuffix("Fast").endswith(("Tokenizer", "Processor"))
