"""Pretrained models for the tests that ask for one."""

import pytest


def need_model(name, monkeypatch):
    """Let this test and its child processes reach the model hub, or skip it without the model."""
    monkeypatch.setenv("TPUKIT_TEST_DOWNLOADS", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")  # Its sockets are Rust's, unseen by the guard.
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    hub = pytest.importorskip("huggingface_hub")
    try:
        for file in ("config.json", "model.safetensors"):
            hub.hf_hub_download(name, file)
    except Exception as error:  # Its HTTP client, and so what it raises, changes with the version.
        pytest.skip(f"needs a download of {name}: {type(error).__name__}")
