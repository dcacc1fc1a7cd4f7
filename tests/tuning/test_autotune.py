from ringreduce import settings
from ringreduce.launcher import flags, plan
from tests.support.launch import run_checks


def test_on_three_ranks():
    run_checks(3, "tests/tuning/check_autotune.py")


def test_horovods_section_and_variables_set_the_same(tmp_path):
    section = (
        "enabled: true, log_file: a.csv, warmup_samples: 5, steps_per_sample: 6, bayes_opt_max_samples: 7"
    )
    (tmp_path / "c.yaml").write_text(f"autotune: {{{section}, gaussian_process_noise: 0.9}}")
    options = flags.parse(["-np", "1", "--config-file", str(tmp_path / "c.yaml"), "true"])
    assert list(options.notes) == ["--autotune-gaussian-process-noise"]
    values = {
        "": 1,
        "_LOG": "a.csv",
        "_WARMUP_SAMPLES": 5,
        "_STEPS_PER_SAMPLE": 6,
        "_BAYES_OPT_MAX_SAMPLES": 7,
    }
    chosen = settings.load({f"HOROVOD_AUTOTUNE{name}": str(value) for name, value in values.items()})
    assert settings.load(plan.make(options).exports) == chosen
    assert chosen == settings.Settings(
        autotune=True,
        autotune_log="a.csv",
        autotune_warmup_samples=5,
        autotune_steps_per_sample=6,
        autotune_samples=7,
    )
