"""The entry point. Except in a probe, standard input is a MessageSocket to the parent process."""

import gc
import os
import signal
import sys
import time

from agent.errors import InputError
from agent.ipc.messages import MessageSocket, ProgramReady, WorkerConfig, WorkerStarted
from agent.ipc.processes import initialise_child
from agent.redaction import describe_error
from agent.sip_worker.endpoint import Endpoint, log
from agent.sip_worker.user_agent import UserAgent
from agent.sip_worker.worker import Worker


def main(mode: str, *arguments: str) -> None:
    # A collection on pjmedia's thread could free a pjsua2 object there, which aborts the process.
    gc.disable()
    if mode == "probe":
        endpoint = Endpoint(int(arguments[0]))
        print(endpoint.max_call_count, flush=True)
        os._exit(0)  # Destroying the endpoint would take a second.
    parent = MessageSocket(sys.stdin.fileno(), timeout_s=None)
    if mode == "user-agent":
        log.connection = parent
        UserAgent(parent, *arguments).run()
    else:
        run_fork_server(parent)
    os._exit(0)


def run_fork_server(supervisor: MessageSocket) -> None:
    """Fork a worker for each request, so that all workers share pjsua2's memory."""
    supervisor_pid = os.getppid()
    initialise_child("sip-forkserver", supervisor_pid)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # A collection in a worker would write to, and so copy, every shared page.
    supervisor.send(ProgramReady())
    while True:
        config, descriptors = supervisor.receive()
        if not isinstance(config, WorkerConfig):
            return
        # After a double fork the supervisor adopts the worker, which then outlives this process.
        if pid := os.fork():
            os.waitpid(pid, 0)
            for descriptor in descriptors:
                os.close(descriptor)
            continue
        intermediate_pid = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == intermediate_pid:
            time.sleep(0.0005)
        initialise_child(config.name, supervisor_pid)
        null_descriptor = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null_descriptor, supervisor.fileno())
        os.close(null_descriptor)
        os._exit(_run_worker(config, *descriptors))


def _run_worker(
    config: WorkerConfig, reply_descriptor: int, log_descriptor: int, *descriptors: int
) -> int:
    """Return the worker's exit status."""
    try:
        reply = MessageSocket(reply_descriptor)
        reply.send(WorkerStarted(os.getpid()))
        reply.close()
        log.connection = MessageSocket(log_descriptor)
        Worker(config, *descriptors).run()
    except InputError as error:
        print(f"pehchan: {error}", file=sys.stderr, flush=True)
        return 2
    except BaseException as error:
        log.error("process_failed", process=config.name, detail=describe_error(error))
        return 1
    return 0
