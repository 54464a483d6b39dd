"""Functions that the tests of `adapt` share."""

import underglass
from underglass.workflows.adaptation import auto_config, stages

IMPROVING_STEP_COUNT = 30
"""After this many training steps, the shipped weights improve the test pairs."""
QUANTIZATION_STEP_COUNT = 2
PREVIEW_OPTIONS = ("--network", "preview", "--encoding", "linear")


def use_fixed_steps(monkeypatch, training_steps=IMPROVING_STEP_COUNT, calibration_steps=40):
    """Give each stage steps instead of minutes and small batches, so that nothing depends on the machine's speed.

    `training_steps` is a number, or a function of the keyword arguments of `train`. Returns a list, to which each
    stage appends the name of the function that it calls.
    """
    calls = []

    def patch_function(name, get_steps):
        function = getattr(underglass, name)

        def call_with_steps(*arguments, **options):
            calls.append(name)
            return function(*arguments, **options | {"minutes": None, "steps": get_steps(options)})

        monkeypatch.setattr(stages, name, call_with_steps)

    patch_function("calibrate", lambda _: calibration_steps)
    patch_function("train", training_steps if callable(training_steps) else lambda _: training_steps)
    patch_function("quantize_weights", lambda options: options.get("steps", QUANTIZATION_STEP_COUNT))
    monkeypatch.setattr(auto_config, "_CPU_BATCH_PIXELS", 1)
    monkeypatch.setattr(auto_config, "_CPU_RANGE_CALIBRATION_PIXELS", 150_000)
    monkeypatch.setattr(auto_config, "_GENERATED_TILE_COUNT", 2)
    # The step counts suit a shipped panel's weights, so only `from_scratch` selects the generic ones.
    monkeypatch.setattr(auto_config, "MIN_SHIPPED_PANEL_ADVANTAGE_DB", -1000)
    return calls


def add_recipe_settings(monkeypatch, *settings):
    """Append `settings` to those that `adapt` chooses."""
    build_settings = auto_config.build_recipe_settings
    monkeypatch.setattr(
        auto_config, "build_recipe_settings", lambda *arguments: [*build_settings(*arguments), *settings]
    )


def create_interrupter(status_prefix=""):
    """Return a progress callback that raises `KeyboardInterrupt` at the first status with `status_prefix`."""

    def interrupt(_, status):
        if status.startswith(status_prefix):
            raise KeyboardInterrupt

    return interrupt


def read_directory(directory):
    """Return the content of each file in `directory` by its name."""
    return {path.name: path.read_bytes() for path in directory.iterdir()}
