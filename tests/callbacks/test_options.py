import json
import sys
from inspect import signature
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI, OptimizerCallable

from lightning_rec.callbacks import BaselineComparison, CompileModel, CompileOptimizerStep
from tests.callbacks.models import Plain
from tests.callbacks.test_baseline_record import FORMAT_1, by_formula, fixed_batches

CALLS = []
HERE = "tests.callbacks.test_options"


def note(value):
    CALLS.append(type(value).__name__)
    return value


def backend(graph, example_inputs, **options):
    CALLS.append("backend")
    return graph


OPTIONS = {
    CompileModel: {
        "backend": "eager",
        "fullgraph": True,
        "dynamic": True,
        "compile_on_step": 1,
        "mode": None,
        "options": None,
        "dynamo_config": {"recompile_limit": 4},
        "pre_compile_fn": f"{HERE}.note",
        "post_compile_fn": f"{HERE}.note",
        "input_transformer": f"{HERE}.note",
        "hoist_lookups": True,
    },
    CompileOptimizerStep: {"backend": f"{HERE}.backend", "fullgraph": True, "dynamic": False, "mode": None},
    BaselineComparison: {
        "steps": 1,
        "on_mismatch": "warn",
        "steps_after_compile": 1,
        "output_tolerance": 1e-3,
        "update_tolerance": 0.07,
        "report_path": "out/report.json",
        "save_record": "out/record.json",
        "compare_with": str(FORMAT_1),
        "max_table_copy_mb": 1,
        "share": ["optimizer"],
    },
}


def from_yaml(options, monkeypatch, model=Plain, *arguments):
    callbacks = [
        {"class_path": f"lightning_rec.callbacks.{kind.__name__}", "init_args": args} for kind, args in options.items()
    ]
    trainer = {"strategy": "rec_sharded", "accelerator": "cpu", "max_steps": 2, "callbacks": callbacks}
    Path("config.yaml").write_text(
        yaml.safe_dump({"trainer": trainer | {"logger": False, "enable_checkpointing": False}})
    )
    monkeypatch.setattr(sys, "argv", ["train", "--config", "config.yaml", *arguments])
    return LightningCLI(model, run=False, seed_everything_default=False, save_config_callback=None)


def test_every_option_can_be_set_from_yaml(monkeypatch):
    assert all(list(signature(kind).parameters) == list(args) for kind, args in OPTIONS.items())
    cli = from_yaml(OPTIONS, monkeypatch)
    saved = yaml.safe_load(cli.parser.dump(cli.config, skip_none=False))["trainer"]["callbacks"]
    assert [callback["init_args"] for callback in saved] == list(OPTIONS.values())
    cli.trainer.fit(by_formula(), fixed_batches(0))
    assert sorted(sys.modules[HERE].CALLS) == ["Plain", "Plain", "backend", "dict", "dict"]
    report = json.loads(Path("out/report.json").read_text())
    assert (report["passed"], [step["compiled"] for step in report["steps"]]) == (True, [False, True])
    assert {check["tolerance"] for check in report["steps"][0]["checks"]} >= {1e-3, 0.07}
    assert len(json.loads(Path("out/record.json").read_text())["steps"]) == 2


class Configured(Plain):
    def __init__(self, optimizer: OptimizerCallable):
        super().__init__()
        self.optimizer = optimizer

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def test_a_model_that_holds_a_partial_from_the_command_line_can_be_compared(monkeypatch):
    cli = from_yaml({BaselineComparison: {}}, monkeypatch, Configured, "--model.optimizer=torch.optim.SGD")
    cli.trainer.fit(cli.model, fixed_batches(0))
    assert len(cli.trainer.callbacks[0].report["steps"]) == 2


def test_a_mode_and_options_from_yaml_both_reach_inductor(monkeypatch):
    options = {"mode": "max-autotune-no-cudagraphs", "options": {"fallback_random": False}}
    given = from_yaml({CompileModel: options}, monkeypatch).trainer.callbacks[0]._arguments["options"]
    assert (given["max_autotune"], given["fallback_random"]) == (True, False)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (CompileModel, {"backend": "inducter"}, "Use one of .*inductor"),
        (CompileOptimizerStep, {"backend": f"{HERE}.absent"}, "cannot be imported"),
        (CompileModel, {"compile_on_step": -1}, "0 or more"),
        (CompileModel, {"dynamo_config": {"fast": True}}, "no such setting"),
        (CompileOptimizerStep, {"mode": "fast"}, "Use one of .*max-autotune"),
        (BaselineComparison, {"steps": 0}, "1 or more"),
        (BaselineComparison, {"on_mismatch": "ignore"}, "'raise' or 'warn'"),
        (BaselineComparison, {"update_tolerance": 0}, "positive"),
        (BaselineComparison, {"save_record": "a.json", "compare_with": "./a.json"}, "same file"),
    ],
)
def test_a_bad_option_is_refused_with_the_remedy(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(**options)
