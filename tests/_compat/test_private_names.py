"""Fails when a release of torch, TorchRec or Lightning moves a private name that we depend on.

The names are found in our own syntax trees. One that we import is looked up, since some are reached only on a GPU. One
that we override, assign or spell in a string would just stop having an effect, so the library must be seen to read it.
"""

import ast
import inspect
import pkgutil
import textwrap
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch

import lightning_rec

LIBRARIES = ("torch", "torchrec", "fbgemm_gpu", "lightning", "pytorch_lightning", "torchmetrics")
PACKAGE = Path(lightning_rec.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(source)
    for path in sorted({*PACKAGE.glob("*.py"), *(path for top in PACKAGE.iterdir() for path in top.rglob("*.py"))})
    for source in [path.read_text()]
}

CONNECTORS, SHARDING = "lightning.pytorch.trainer.connectors", "torchrec.distributed.sharding"
ROUTERS = "torchrec.distributed.embeddingbag torchrec.distributed.embedding"
# For a name that we plant or probe, the code that must still use it. An override that its base calls needs no entry.
USED_BY = {
    "_val_check_time_interval": "lightning.pytorch.loops.training_epoch_loop",
    "_apply": "torch.nn:Module.to",
    "_backward_hooks": "torch:Tensor.register_hook",
    "_compiled_call_impl": "torch.nn:Module._wrapped_call_impl",
    "_ddp_params_and_buffers_to_ignore": "torch.nn.parallel.distributed lightning.pytorch.overrides.distributed",
    "_dynamo_source": "torch._functorch._aot_autograd.frontend_utils",
    "_in_backward_optimizers": "torch.distributed.optim.apply_optimizer_in_backward",
    "_optimizer_kwargs": "torch.distributed.optim.apply_optimizer_in_backward",
    "_optimizer_state_dict_post_hooks": "torch.optim:Optimizer.register_state_dict_post_hook",
    "_parameters": "torch.nn:Module.__getattr__",
    "_schema": "torch._ops:OpOverload",
    "_torchdynamo_orig_callable": "torch._dynamo.eval_frame",
    "_check_mixed_imports": "lightning.pytorch.utilities.compile lightning.pytorch.utilities.model_helpers",
    "_current_fx_name": "lightning.pytorch:LightningModule.log",
    "_computed": f"{CONNECTORS}.logger_connector.result:_ResultCollection",
    "_configure_launcher": f"{CONNECTORS}.accelerator_connector",
    "_instantiator": "lightning.pytorch.core.mixins.hparams_mixin lightning.pytorch.core.saving",
    "_log_model": "lightning.pytorch.loggers:WandbLogger lightning.pytorch.loggers:MLFlowLogger",
    "_on_before_batch_transfer": "lightning.pytorch.loops:_TrainingEpochLoop.advance",
    "_trainer": "lightning.pytorch:LightningModule",
    "_CROSS_PG": "torchrec.distributed.comm",
    "_INTRA_PG": "torchrec.distributed.comm",
    "_device": "torchrec:EmbeddingBagCollection torchrec:EmbeddingCollection",
    "_dist": f"{SHARDING}.rw_sharding:RwPooledEmbeddingDist.forward",
    "_intra_dist": f"{SHARDING}.twrw_sharding:TwRwPooledEmbeddingDist.forward",
    "_has_uninitialized_input_dist": ROUTERS,
    "_optimizer_classes": "torchrec.distributed.planner.shard_estimators",
}
# Names of our own that we keep on others' objects, or reach only through vars().
OURS = {"_own_class", "_on_use", "_meta_writes", "_batches", "_rendezvous", "_rec_anchor"}

# How the libraries go about their work, where we imitate or lean on it: whole expressions, statements or targets.
RELIED_ON = {
    "torchrec.distributed.embeddingbag:ShardedEmbeddingBagCollection": ["self._lookups"],
    "torchrec.distributed.embedding:ShardedEmbeddingCollection": ["self._lookups"],
    f"{SHARDING}.rw_sharding:RwPooledEmbeddingDist": [
        "self._dist is None",
        "input_splits=sharding_ctx.batch_size_per_rank",
    ],
    f"{SHARDING}.twrw_sharding:TwRwPooledEmbeddingDist": ["self._intra_dist is None"],
    "torchrec.distributed.comm": ["_INTRA_PG is None", "_CROSS_PG is None", "'LOCAL_WORLD_SIZE'"],
    "torch.distributed.optim.apply_optimizer_in_backward": ["param._optimizer_classes.append(optimizer_class)"],
    "torch.serialization": ["storage._checkpoint_offset ="],
    "torchrec:EmbeddingBagCollection": ["return self._device"],
    "torchrec:EmbeddingCollection": ["return self._device"],
    "lightning.pytorch.loops:_TrainingEpochLoop.advance": [
        "self._broadcast_sigterm_tensor()",
        "next(data_fetcher)",
        "data_fetcher.done",
        "trainer.precision_plugin.convert_input(batch)",
        "trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)",
        "call._call_strategy_hook(trainer, 'batch_to_device', batch, dataloader_idx=0)",
    ],
    "lightning.pytorch.loops:_FitLoop": [
        "self.setup_data()",
        "self.max_batches =",
        "trainer.val_check_batch =",
        "state_dict['combined_loader'] =",
    ],
    "lightning.pytorch.loops:_EvaluationLoop": ["self.setup_data()", "self.skip", "self.on_run_end()"],
    "lightning.pytorch.loops:_PredictionLoop": ["self.setup_data()", "self.skip", "self.on_run_end()"],
    f"{CONNECTORS}.data_connector:_DataConnector": ["self.trainer._accelerator_connector.use_distributed_sampler"],
    f"{CONNECTORS}.logger_connector.result:_ResultCollection": [
        "batch_size = self.batch_size",
        "result_metric.has_reset",
    ],
    "lightning.pytorch.callbacks:ModelCheckpoint": ["self._last_global_step_saved =", "self._last_checkpoint_saved ="],
    "lightning.pytorch.trainer.call:_call_strategy_hook": ["pl_module._current_fx_name = hook_name"],
    "lightning.pytorch:LightningModule._on_before_batch_transfer": ["'on_before_batch_transfer'"],
}


def is_private(name):
    of_named_tuples = ("_asdict", "_fields", "_make", "_replace")
    return name.startswith("_") and not name.startswith("__") and name.isidentifier() and name not in of_named_tuples


@cache
def walk(tree):
    return list(ast.walk(tree))


def nodes(tree, *kinds):
    return [node for node in walk(tree) if isinstance(node, kinds)]


@cache
def tree_of(code):
    return ast.parse(textwrap.dedent(inspect.getsource(pkgutil.resolve_name(code) if isinstance(code, str) else code)))


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def spelled(tree):
    """The names in strings, as in ``vars(x)["name"]``, ``getattr(x, "name", None)`` and ``"name" in x``."""
    by_name = ("getattr", "hasattr", "setattr", "get", "pop", "setdefault")
    calls = [call for call in nodes(tree, ast.Call) if last_name(call.func) in by_name]
    keys = [*(node.slice for node in nodes(tree, ast.Subscript)), *(value for call in calls for value in call.args)]
    keys += [test.left for test in nodes(tree, ast.Compare) if isinstance(test.ops[0], ast.In | ast.NotIn)]
    return {key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str)}


@cache
def read_in(tree):
    loads = [node for node in nodes(tree, ast.Attribute, ast.Name) if isinstance(node.ctx, ast.Load)]
    return set(map(last_name, loads)) | spelled(tree)


def imported(tree):
    """For each local name, the dotted name in a library that it stands for."""
    names = {}
    for node in nodes(tree, ast.Import, ast.ImportFrom):
        for alias in node.names:
            full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            names[alias.asname or alias.name] = full
    return {local: full for local, full in names.items() if full.partition(".")[0] in LIBRARIES}


def private_paths(tree):
    """Such as ``torch._C._dispatch_has_kernel``."""
    names = imported(tree)
    chains = [ast.unparse(node).split(".") for node in nodes(tree, ast.Attribute)]
    plain = [chain for chain in chains if chain[0] in names and all(map(str.isidentifier, chain))]
    paths = {*names.values(), *(".".join([names[first], *rest]) for first, *rest in plain)}
    return {path for path in paths if any(map(is_private, path.split(".")))}


def planted(tree):
    """What a module assigns on other objects or spells in strings, and does not define itself."""
    stores = [node for node in nodes(tree, ast.Attribute) if isinstance(node.ctx, ast.Store)]
    own = {node.attr for node in stores if ast.unparse(node.value) == "self"}
    own |= {ast.unparse(node.target) for node in nodes(tree, ast.AnnAssign)}
    own |= {node.name for node in nodes(tree, ast.FunctionDef)}
    return set(filter(is_private, {node.attr for node in stores} | spelled(tree))) - own - OURS


def overrides():
    """Each private method that a base from a library has too, or that we never call, with those bases."""
    called = set().union(*map(read_in, TREES.values()))
    for name in (name for name, tree in TREES.items() if nodes(tree, ast.ClassDef)):
        for cls in vars(import_module(name)).values():
            if not inspect.isclass(cls) or cls.__module__ != name:
                continue
            bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in LIBRARIES]
            ours = [base for base in cls.__mro__ if base.__module__ in TREES]
            methods = {method for base in ours for method, value in vars(base).items() if inspect.isfunction(value)}
            for method in filter(is_private, methods):
                if bases and (method not in called or any(method in vars(base) for base in bases)):
                    yield f"{cls.__name__}.{method}", method, bases


def is_used(name):
    return name in USED_BY and all(name in read_in(tree_of(code)) for code in USED_BY[name].split())


def resolves(path):
    try:
        pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return path.startswith("torch._C._cuda") and torch.version.cuda is None
    return True


def test_the_private_names_that_we_import_exist():
    paths = set().union(*map(private_paths, TREES.values()))
    assert any(path.startswith("torch._C.") for path in paths)
    assert [path for path in sorted(paths) if not resolves(path)] == []


def test_the_private_methods_that_we_override_are_still_called():
    found = list(overrides())
    assert "_configure_launcher" in [method for _, method, _ in found]
    dead = [
        label
        for label, method, bases in found
        if not any(method in vars(base) for base in bases)
        or not (is_used(method) or any(method in read_in(tree_of(inspect.getmodule(base))) for base in bases))
    ]
    assert dead == [], "No base has and calls these. If other code of the library does, name it in USED_BY."


def test_the_private_attributes_that_we_set_or_probe_are_still_used():
    found = {name: module for module, tree in TREES.items() for name in planted(tree)}
    assert "_ddp_params_and_buffers_to_ignore" in found
    unused = {name: module for name, module in found.items() if not is_used(name)}
    assert unused == {}, "Name the library's code that uses each in USED_BY, or add it to OURS."


@pytest.mark.parametrize("code", RELIED_ON)
def test_the_libraries_still_work_as_we_take_them_to(code):
    parts = nodes(tree_of(code), ast.expr, ast.keyword, ast.Assign, ast.Return)
    assigned = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]
    present = {*map(ast.unparse, parts), *(f"{ast.unparse(target)} =" for target in assigned)}
    assert [use for use in RELIED_ON[code] if use not in present] == []


@pytest.mark.parametrize(
    ("library", "homes"),
    [
        ("torchrec", ("_compat.torchrec",)),
        (
            "lightning",
            (
                "_compat.lightning",
                *(f"strategies.pipeline.{name}" for name in ("signals", "training_loops", "evaluation_loops")),
            ),
        ),
    ],
)
def test_private_names_are_imported_in_few_modules(library, homes):
    assert len(TREES) > 20
    importers = {
        module.removeprefix("lightning_rec.")
        for module, tree in TREES.items()
        for path in imported(tree).values()
        if path.startswith(f"{library}.") and any(map(is_private, path.split(".")))
    }
    assert importers <= set(homes)
