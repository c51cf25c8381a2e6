"""Start the processes that match grammars. matcher.py is their side."""

import os
import socket
import subprocess
import sys
import weakref
from importlib.util import find_spec
from multiprocessing.connection import Connection

from nopal.errors import NopalError
from nopal.imports import importing
from nopal.sampling import matcher


class Matchers:
    """Holds one vocabulary's process, which ends when this is gone. Threads and forks share it."""

    def __init__(self, tokens: list[bytes], ends: list[int]) -> None:
        self._vocabulary = tokens, ends
        self._control = self._start()

    def connect(self) -> Connection:
        """A new process, which ends when the connection is closed."""
        try:
            try:
                descriptors = self._ask()
            except ConnectionError:  # something has killed it
                self._control = self._start()
                descriptors = self._ask()
        except OSError as error:
            raise failure(error) from error
        if not descriptors:
            raise failure("too many processes or open files")
        os.set_inheritable(descriptors[0], False)
        return Connection(descriptors[0])

    def _ask(self) -> list[int]:
        """Any answer serves any caller, so there is no lock."""
        control = self._control
        control.send(b".")
        answer, descriptors, *_ = socket.recv_fds(control, 1, 1)
        if not answer:
            raise ConnectionResetError("it has ended")
        return descriptors

    def _start(self) -> socket.socket:
        try:
            with importing:  # a fork that held the other end would hide the process's death
                check_installed()
                ours, theirs = socket.socketpair()
                weakref.finalize(self, ours.close)
                with theirs:
                    for end in ours, theirs:
                        end.setblocking(True)  # whatever socket.setdefaulttimeout says
                    process = subprocess.Popen(
                        [sys.executable, "-P", matcher.__file__, str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,  # out of Ctrl-C's reach
                    )
            try:
                with Connection(os.dup(ours.fileno())) as starter:
                    starter.send((list(map(str, sys.path)), *self._vocabulary))
                    problem = starter.recv()
            except BaseException:
                process.kill()
                raise
            finally:
                process.wait()
        except (OSError, EOFError) as error:
            raise failure(repr(error)) from error
        if problem:
            raise failure(problem)
        return ours


def check_installed() -> None:
    if find_spec("llguidance") is None:
        raise NopalError(
            "JSON output and forced tool calls need llguidance, which is in Nopal's "
            "optional extra `json`: pip install llguidance"
        )


def failure(cause: object) -> NopalError:
    return NopalError(f"cannot start {sys.executable} to match a schema or grammar: {cause}")
