"""What tfbert changes in Horovod's source before building it. docs/install.md lists the reasons for users."""

from pathlib import Path

# Part of the wheel's version: raise it with any change here, so that older wheels are not reused.
REVISION = 5
GRACE_SECONDS = 60


def edit_source(root: Path) -> None:
    def replace(name: str, old: str, new: str) -> None:
        text = (root / name).read_text()
        assert old in text, f"{name} has a verified checksum, so it holds {old!r}"
        (root / name).write_text(text.replace(old, new))

    # The allreduce inside XLA uses headers that TensorFlow has dropped. Ours runs outside XLA.
    (root / "horovod/tensorflow/xla_mpi_ops.cc").write_text("")
    for edit in (*_BUILDING, *_GPUS, *_LAUNCHER, *_ELASTIC):
        replace(*edit)


_MUTING = "sys.stderr = open(os.devnull, 'w')"
_BUILDING = [
    # Python 3.12 has no distutils, and horovodrun imports this file.
    (
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # Debug information takes build time and makes the library many times larger.
    ("setup.py", "'RelWithDebInfo'", "'Release'"),
]

_GPUS = [
    # TensorFlow no longer exports this function.
    (
        "horovod/tensorflow/mpi_ops.cc",
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);",
        "inline GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n}",
    ),
    (
        "horovod/tensorflow/mpi_ops.cc",
        "// Forward declaration of AsGpuStreamValue",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
    ),
    # Finds NCCL's wheel in whichever environment Horovod's is installed.
    ("CMakeLists.txt", "# CUDA and ROCM", 'set(CMAKE_BUILD_RPATH "$ORIGIN/../../nvidia/nccl/lib")'),
]

_SHELL = "horovod/runner/common/util/safe_shell_exec.py"
_LAUNCHER = [
    # Gloo would listen where the host's name resolves to, often the loopback, and not on the chosen interface.
    (
        "horovod/common/gloo/gloo_context.cc",
        "  }\n\n  attr device_attr;\n  device_attr.iface = gloo_iface_;",
        "  }\n\n  attr device_attr;\n  device_attr.iface = global_context.gloo_iface_;",
    ),
    # horovodrun imports TensorFlow in a child to see what was built. It mutes Python there, but not TensorFlow's C++.
    ("horovod/common/util.py", _MUTING, f"{_MUTING}; os.dup2(sys.stderr.fileno(), 2)"),
    # A rank that is told to stop needs time to finish its step and save.
    (
        _SHELL,
        "wait_procs(p.children(), timeout=GRACEFUL_TERMINATION_TIME_S)",
        f"wait_procs(p.children(), timeout=float(os.environ.get('TFBERT_GRACE_SECONDS', {GRACE_SECONDS})))",
    ),
    # Only the shell's children are given that time, and bash would turn itself into a lone command.
    (_SHELL, "Popen(command, shell=True,", "Popen(command + '\\nexit $?', shell=True,"),
    # Once the rank has left, its shell passes the exit code on. Horovod would freeze and kill it meanwhile.
    (_SHELL, "    # Freeze the process", "    if gone and not alive:\n        return\n\n    # Freeze the process"),
    # Two threads would wait for the shell, and the one that came second would take its exit code for 0.
    (_SHELL, "        p.terminate()\n", "        p.kill()\n"),
    (_SHELL, "p.wait(timeout=GRACEFUL_TERMINATION_TIME_S)", "pass"),
    # A scheduler should see the exit code of the rank that failed first, and the user no second traceback.
    (
        "horovod/runner/launch.py",
        "\n    _run(args)\n",
        """
    try:
        _run(args)
    except RuntimeError as error:
        if '--elastic-timeout' in str(error):
            print('Error:', error, file=sys.stderr)
            sys.exit(75)
        _, is_a_rank, code = str(error).rpartition('Exit code: ')
        if not is_a_rank:
            raise
        sys.exit(int(code))
""",
    ),
]

_REGISTRY = "horovod/runner/elastic/registration.py"
_ELASTIC = [
    # A worker whose host has been taken out would abort and dump core.
    (
        "horovod/common/gloo/gloo_context.cc",
        '"] has been removed from elastic job";\n      throw std::runtime_error(out.str());',
        '"] has left the elastic job.\\n";\n      std::fputs(out.str().c_str(), stderr);\n      std::_Exit(0);',
    ),
    # The driver would wait for ever for a stalled worker to say whether it is still there.
    (_REGISTRY, "action=self._action)", "action=self._action, timeout=self._driver._timeout)"),
    (
        _REGISTRY,
        "                    # Timeout or other non-recoverable error, so exit\n                    raise\n",
        "                    self._driver.stop('A worker did not answer within --elastic-timeout.')\n"
        "                    return rendezvous_id\n",
    ),
]
