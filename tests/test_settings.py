import logging

import pytest

from ringreduce import log, settings


def test_defaults_pass_their_own_checks_as_ringrun_writes_them():
    defaults = settings.Settings()
    written = {settings.variable(name): str(getattr(defaults, name)) for name in settings.DECLARATIONS}
    assert settings.load(written) == settings.load({}) == defaults


def test_the_environment_is_read_at_each_call(monkeypatch):
    monkeypatch.setenv("RINGREDUCE_CACHE_CAPACITY", "7")
    assert settings.load().cache_capacity == 7
    monkeypatch.setenv("RINGREDUCE_CACHE_CAPACITY", "0")
    assert settings.load().cache_capacity == 0


@pytest.mark.parametrize(
    ("environ", "name", "value"),
    [
        ({"HOROVOD_FUSION_THRESHOLD": "1024"}, "fusion_threshold", 1024),
        ({"HOROVOD_FUSION_THRESHOLD": "1", "RINGREDUCE_FUSION_THRESHOLD": "2"}, "fusion_threshold", 2),
        ({"HOROVOD_CACHE_CAPACITY": "5", "RINGREDUCE_CACHE_CAPACITY": ""}, "cache_capacity", 5),
        ({"RINGREDUCE_SLOT_BYTES": " 64 MiB "}, "slot_bytes", 64 << 20),
        ({"RINGREDUCE_SEGMENT_BYTES": "4k"}, "segment_bytes", 4096),
        ({"RINGREDUCE_TRANSPORT": "Shared-Memory"}, "transport", "shared_memory"),
        ({"HOROVOD_HIERARCHICAL_ALLREDUCE": "1"}, "gpu_transport", "hierarchical"),
        ({"HOROVOD_HIERARCHICAL_ALLREDUCE": "0"}, "gpu_transport", "nccl"),
        (
            {"HOROVOD_HIERARCHICAL_ALLREDUCE": "1", "RINGREDUCE_GPU_TRANSPORT": "staged"},
            "gpu_transport",
            "staged",
        ),
        ({"HOROVOD_LOG_LEVEL": "debug"}, "log_level", "DEBUG"),
        ({"HOROVOD_LOG_HIDE_TIME": "true"}, "log_hide_time", True),
    ],
)
def test_spellings(environ, name, value):
    assert getattr(settings.load(environ), name) == value


@pytest.mark.parametrize(
    ("name", "text", "allowed"),
    [
        ("RINGREDUCE_TRANSPORT", "gloo", "auto, shared_memory, ring, hierarchical"),
        ("HOROVOD_FUSION_THRESHOLD", "-1", "a size in bytes"),
        ("RINGREDUCE_CACHE_CAPACITY", "1.5", "0 or more"),
        ("RINGREDUCE_SLOT_BYTES", "63", "from 64 bytes to 64MiB"),
        ("RINGREDUCE_SEGMENT_BYTES", "65MiB", "from 16 bytes to 64MiB"),
        ("RINGREDUCE_START_TIMEOUT", "nan", "above 0"),
        ("HOROVOD_HIERARCHICAL_ALLREDUCE", "maybe", "0 or 1"),
    ],
)
def test_a_bad_value_is_named_with_its_range(name, text, allowed):
    with pytest.raises(ValueError, match=f"{name} is '{text}', but must be .*{allowed}"):
        settings.load({name: text})


def test_only_what_shapes_the_traffic_must_be_agreed():
    usual = settings.Settings().agreed()
    assert settings.Settings(host_id="a", log_level="DEBUG", start_timeout=1).agreed() == usual
    assert settings.Settings(slot_bytes=64).agreed() == usual | {"RINGREDUCE_SLOT_BYTES": 64}


def test_configuring_the_log_again_does_not_double_its_lines(capsys, monkeypatch):
    logger = logging.getLogger("ringreduce")
    for name, value in {"handlers": [], "propagate": True, "level": logger.level}.items():
        monkeypatch.setattr(logger, name, value)
    for rank in (2, 3):
        log.configure(settings.Settings(log_level="INFO", log_hide_time=True), rank)
    logging.getLogger("ringreduce.part").info("shown")
    logging.getLogger("ringreduce.part").debug("hidden")
    assert capsys.readouterr().err == "ringreduce rank 3 INFO: shown\n"
