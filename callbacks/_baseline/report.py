"""What the comparison found, as a table, as metrics, as JSON and as a message."""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from tabulate import tabulate

from lightning_rec.callbacks._baseline.checks import Check

KIND, FORMAT = "lightning_rec baseline report", 1

BATCH = "batch"

_NAMED_IN_A_MESSAGE = 3


class StepResult(NamedTuple):
    step: int
    compiled: bool
    loss: float
    baseline_loss: float
    milliseconds: float
    baseline_milliseconds: float
    checks: list[Check]
    draws_alike: bool
    sweeping: list[str]
    """The weights of the fused tables that do not follow the lazy rule."""

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def notable(self) -> Check:
        """The first check that failed, or the one that came closest."""
        measured = [check for check in self.checks if check.tensor != BATCH]
        return next(iter(self.failures), max(measured, key=lambda check: check.severity))


def mismatch_message(result: StepResult) -> str:
    failures = result.failures
    named = [
        f"{check.error:.0f} of the loader's batches did not reach their step as they were"
        if check.tensor == BATCH
        else f"{check.tensor} is off by {check.error:.2e} (tolerance {check.tolerance:.0e})"
        for check in failures[:_NAMED_IN_A_MESSAGE]
    ]
    more = f", and {len(failures) - len(named)} more checks fail" if len(failures) > len(named) else ""
    if not result.draws_alike:
        advice = (
            "The run drew other random numbers than the baseline. Under inductor, leave `fallback_random` "
            "on while you compare."
        )
    elif all(check.tensor.endswith("against the record") for check in failures):
        advice = "The run agrees with its reference model, so look for a change of data, seed, model or settings."
        if any(check.tensor == f"'{name}' against the record" for check in failures for name in result.sweeping):
            advice += (
                " If the record's fused tables changed only in the rows that were looked up, as all did in release "
                "0.1.0, repeat that run with RecShardedStrategy(lazy_updates=True)."
            )
    else:
        advice = "To find the cause, turn off compiling, the pipeline and sharding one at a time."
    compiled = ", which was compiled" if result.compiled else ""
    return f"The run left the baseline at step {result.step}{compiled}: {'; '.join(named)}{more}. {advice}"


def metrics(result: StepResult) -> dict[str, float]:
    return {
        "baseline/loss": result.baseline_loss,
        "baseline/error_over_tolerance": max(check.severity for check in result.checks if check.tensor != BATCH),
        "baseline/passed": float(not result.failures),
        "baseline/run_step_ms": result.milliseconds,
        "baseline/step_ms": result.baseline_milliseconds,
    }


def as_json(results: Sequence[StepResult]) -> dict[str, Any]:
    first = next((result for result in results if result.failures), None)
    return {
        "kind": KIND,
        "format": FORMAT,
        "passed": first is None,
        "first_mismatch": first and {"step": first.step, **first.notable._asdict()},
        "run_step_ms": median(result.milliseconds for result in results),
        "baseline_step_ms": median(result.baseline_milliseconds for result in results),
        "steps": [
            {
                "step": result.step,
                "compiled": result.compiled,
                "loss": result.loss,
                "baseline_loss": result.baseline_loss,
                "run_step_ms": result.milliseconds,
                "baseline_step_ms": result.baseline_milliseconds,
                "checks": [check._asdict() for check in result.checks],
            }
            for result in results
        ],
    }


def as_table(results: Sequence[StepResult]) -> str:
    rows = [
        [
            f"{result.step}{' (compiled)' if result.compiled else ''}",
            f"{result.loss:.6g}",
            f"{result.baseline_loss:.6g}",
            result.notable.tensor,
            f"{result.notable.error:.1e}",
            f"{result.notable.tolerance:.0e}",
            f"{result.milliseconds:.1f}",
            f"{result.baseline_milliseconds:.1f}",
            "MISMATCH" if result.failures else "ok",
        ]
        for result in results
    ]
    headers = ["step", "loss", "baseline", "worst check", "error", "tolerance", "run ms", "baseline ms", ""]
    summary = as_json(results)
    verdict = "agrees with" if summary["passed"] else "left"
    return (
        f"BaselineComparison: the run {verdict} the baseline. Median step: {summary['run_step_ms']:.1f} ms, "
        f"baseline {summary['baseline_step_ms']:.1f} ms.\n{tabulate(rows, headers, disable_numparse=True)}"
    )
