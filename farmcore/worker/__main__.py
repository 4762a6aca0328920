"""`python -m farmcore.worker TICKET`: what a job runs."""

import argparse
import sys

from farmcore.wire.sockets import prepare_process
from farmcore.wire.ticket import Ticket
from farmcore.worker.supervisor import Supervisor


def main() -> int:
    parser = argparse.ArgumentParser("python -m farmcore.worker", description="Join a farm as a worker.")
    parser.add_argument("ticket", help="the ticket file in the farm's run folder, or - for standard input")
    parser.add_argument("--job", type=int, help="the master's number for this job; leave it out by hand")
    parser.add_argument("--watch-stdin", action="store_true", help="leave when standard input ends")
    arguments = parser.parse_args()
    try:
        with open(
            0 if arguments.ticket == "-" else arguments.ticket, "rb", closefd=arguments.ticket != "-"
        ) as file:
            ticket = Ticket.decode(file.readline())
    except (OSError, ValueError) as error:
        sys.exit(
            f"hpcfarm: cannot read the ticket ({error}). Either the farm has ended, or this host cannot see run_dir."
        )
    prepare_process(n_files=8192)  # each slot takes six
    return Supervisor(ticket, arguments.job, watch_stdin=arguments.watch_stdin).run()


if __name__ == "__main__":
    sys.exit(main())
