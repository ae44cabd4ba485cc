"""What tfbert changes in Horovod's source before building it. docs/install.md lists the reasons for users."""

from pathlib import Path

# Part of the wheel's version: raise it with any change here, so that older wheels are not reused.
REVISION = 7
GRACE_SECONDS = 60


def edit_source(root: Path) -> None:
    """Makes the edits below in the unpacked source. Each is a file's name, a text in it, and what replaces that."""

    def replace(name: str, old: str, new: str) -> None:
        text = (root / name).read_text()
        assert old in text, f"{name} has a verified checksum, so it holds {old!r}"
        (root / name).write_text(text.replace(old, new))

    # The allreduce inside XLA uses headers that TensorFlow has dropped. Ours runs outside XLA.
    (root / "horovod/tensorflow/xla_mpi_ops.cc").write_text("")
    for edit in (*_BUILDING, *_GPUS, *_LAUNCHER, *_LISTENING, *_ENVIRONMENT, *_ELASTIC):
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
    # A signal to horovodrun would end only the shell, and leave mpirun and its workers running.
    ("horovod/runner/mpi_run.py", "'-c', mpirun_command]", "'-c', 'exec ' + mpirun_command]"),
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

_GLOO_RUN = "horovod/runner/gloo_run.py"
_NETWORK = "horovod/runner/util/network.py"
_RENDEZVOUS = "horovod/runner/http/http_server.py"
# Each server would listen on every interface. The rendezvous now does so only at the address that ranks are told, which
# on one host is the loopback's.
_LISTENING = [
    (_NETWORK, "def find_port(server_factory):", "def find_port(server_factory, host=''):"),
    (_NETWORK, "addr = ('', port)", "addr = (host, port)"),
    (_RENDEZVOUS, "handler_cls=RendezvousHandler):", "handler_cls=RendezvousHandler, host=''):"),
    (_RENDEZVOUS, "addr, handler_cls, self._verbose))", "addr, handler_cls, self._verbose), host)"),
    (_GLOO_RUN, "rendezvous.start()", "rendezvous.start(host=server_ip)"),
    (_GLOO_RUN, "    global_rendezv_port = rendezvous.start(handler)\n", ""),
    (
        _GLOO_RUN,
        "    run_func_server = None\n",
        "    global_rendezv_port = rendezvous.start(handler, server_ip)\n    run_func_server = None\n",
    ),
    # An elastic job's rank listens for changes of the hosts.
    (
        "horovod/runner/common/util/network.py",
        "addr, self._make_handler()))",
        "addr, self._make_handler()), '127.0.0.1' if nics == 'lo' else '')",
    ),
]

# The launcher's variables, credentials among them, would be words of each rank's command, where `ps` shows them to all
# users. A local rank now inherits them, and a remote one reads them from ssh's standard input.
_ENVIRONMENT = [
    (
        _GLOO_RUN,
        "env.items()\n                          if env_util.is_exportable(key)]",
        "[('PYTHONUNBUFFERED', '1')]]",
    ),
    (_GLOO_RUN, "_exec_command_fn(settings)", "_exec_command_fn(settings, env)"),
    (
        _GLOO_RUN,
        "        if host_address not in local_addresses:\n",
        """        own_env = dict(env)
        if host_address not in local_addresses:
            own_env['HOROVOD_EXPORTS'] = ''.join(
                'export %s=%s\\n' % (key, quote(value)) for key, value in env.items()
                if env_util.is_exportable(key) and key.isascii() and key.isidentifier())
            command = 'eval "$(cat)" ; ' + command
""",
    ),
    # Any shell has printf built in, so that is no process.
    (_GLOO_RUN, "= get_remote_command(", """= 'printf %s "$HOROVOD_EXPORTS" | ' + get_remote_command("""),
    (_GLOO_RUN, "safe_shell_exec.execute(command,", "safe_shell_exec.execute(command, env=own_env,"),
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
