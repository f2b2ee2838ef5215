"""Running a Hydra application."""

import argparse
from collections.abc import Callable
from typing import Any
from unittest import mock

import hydra
from omegaconf import DictConfig


def run_hydra(job: Callable[[DictConfig], Any], config_path: str, config_name: str) -> None:
    # Hydra 1.3 gives argparse a help text that is no string, which Python has refused since 3.14.
    with mock.patch.object(argparse.ArgumentParser, "_check_help", lambda parser, action: None, create=True):
        hydra.main(config_path=config_path, config_name=config_name, version_base="1.3")(job)()
