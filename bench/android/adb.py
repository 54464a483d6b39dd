"""A wrapper around the Android Debug Bridge (`adb`) program, for one connected phone."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UnderglassError

_DEFAULT_TIMEOUT_SECONDS = 300
"""Enough for a command that only transfers files."""
_STATE_MESSAGES = {
    "unauthorized": "has not authorized this computer; unlock it and allow USB debugging",
    "offline": "is offline; reconnect its cable",
    "no permissions": "is not accessible to this user; add a udev rule for it, or join the group plugdev",
}
"""By the start of the state that `adb devices` prints."""


class PhoneError(UnderglassError):
    """No usable phone is connected, or an adb command failed."""


@dataclass(frozen=True)
class AdbResult:
    """The result of one adb command.

    Attributes:
        exit_code: adb's exit status, or None if it timed out.
        output: Its stdout and stderr together.
    """

    exit_code: int | None
    output: str

    @property
    def last_line(self) -> str:
        """The last non-empty line of `output`, which is where adb reports an error."""
        return self.output.strip().rpartition("\n")[2].strip() or "no output"


@dataclass(frozen=True)
class AdbDevice:
    """A connected phone.

    Attributes:
        serial: Its serial number, as `adb devices` lists it.
    """

    serial: str

    @classmethod
    def find_connected(cls, serial: str | None = None) -> "AdbDevice":
        """Return the phone with the number `serial`, or else with that in ANDROID_SERIAL, or else the only one.

        Raises:
            PhoneError: adb is missing, or the phone is absent, ambiguous or not ready.
        """
        if not shutil.which("adb"):
            raise PhoneError("adb is not on the PATH; install the Android SDK Platform-Tools")
        serial = serial or os.environ.get("ANDROID_SERIAL")
        result = _run_adb(["devices"], _DEFAULT_TIMEOUT_SECONDS)
        if result.exit_code != 0:
            raise PhoneError(f"`adb devices` failed: {result.last_line}")
        states = dict(re.findall(r"^(.+)\t(.+)$", result.output, re.MULTILINE))
        if not states:
            raise PhoneError("no phone is connected; connect one and enable USB debugging")
        if not serial and len(states) > 1:
            raise PhoneError(f"several phones are connected ({', '.join(states)}); select one with --serial")
        serial = serial or next(iter(states))
        if serial not in states:
            raise PhoneError(f"no phone with the serial number {serial} is connected; adb lists {', '.join(states)}")
        for state, message in _STATE_MESSAGES.items():
            if states[serial].startswith(state):
                raise PhoneError(f"the phone {serial} {message}")
        if states[serial] != "device":
            raise PhoneError(f"the phone {serial} is in the adb state {states[serial]!r}; expected 'device'")
        return cls(serial)

    def install_apk(self, apk_path: Path) -> None:
        """Install or update the app from `apk_path`. Raises `PhoneError` on failure."""
        result = self._run_command("install", "-r", str(apk_path.resolve()))
        if "INSTALL_FAILED_UPDATE_INCOMPATIBLE" in result.output:
            raise PhoneError(
                f"the installed Underglass app has another signing key than {apk_path}; uninstall it first"
            )
        self._check_result(result, f"installing {apk_path}")

    def push_directory(self, local_directory: Path, remote_directory: str) -> None:
        """Copy `local_directory` to `remote_directory` on the phone. Raises `PhoneError` on failure."""
        result = self._run_command("push", str(local_directory.resolve()), remote_directory)
        self._check_result(result, f"copying files to {remote_directory}")

    def run_shell(self, *arguments: str, timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS) -> AdbResult:
        """Run `arguments` in the phone's shell for at most `timeout_seconds`, and return the unchecked result."""
        # adb joins its arguments for the phone's shell without quoting them.
        return self._run_command("shell", shlex.join(arguments), timeout_seconds=timeout_seconds)

    def check_connected(self, activity: str) -> None:
        """Raise a `PhoneError` that names `activity`, such as "installing x.apk", if the phone is disconnected."""
        if self._run_command("get-state").last_line != "device":
            raise PhoneError(f"the phone {self.serial} was disconnected while {activity}")

    def _check_result(self, result: AdbResult, activity: str) -> None:
        if result.exit_code != 0:
            self.check_connected(activity)
            raise PhoneError(f"{activity} failed: {result.last_line}")

    def _run_command(self, *arguments: str, timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS) -> AdbResult:
        return _run_adb(["-s", self.serial, *arguments], timeout_seconds)


def _run_adb(arguments: list[str], timeout_seconds: float) -> AdbResult:
    try:
        process = subprocess.run(
            ["adb", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout_seconds,
        )
    except subprocess.TimeoutExpired as error:
        return AdbResult(None, _decode_output(error.stdout or b""))
    return AdbResult(process.returncode, _decode_output(process.stdout))


def _decode_output(output: bytes) -> str:
    return output.decode(errors="replace").replace("\r\n", "\n")
