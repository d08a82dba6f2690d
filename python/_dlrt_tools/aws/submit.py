"""`dlrt aws submit`."""

import argparse
import dataclasses
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator

from _dlrt_tools.arguments import Refusal, directory, not_negative, program_name
from _dlrt_tools.aws import code
from _dlrt_tools.aws.account import Account
from _dlrt_tools.aws.consent import add_yes, confirm
from _dlrt_tools.aws.jobs import Job, Queue
from _dlrt_tools.aws.records import CODE
from _dlrt_tools.aws.resume import Resumption
from _dlrt_tools.aws.stack import Stack, add_stack

SUMMARY = "queue a command for a worker, with a folder of code, and print the job's id"
_MOST_LISTED = 20


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [--code DIR] [OPTION...] -- COMMAND..."
    add = command.add_argument
    add_stack(command)
    add(
        "--code",
        type=directory,
        metavar="DIR",
        help="the folder to send, and to run the command in",
    )
    add(
        "--max-hours",
        type=not_negative,
        metavar="H",
        help="stop the job after this many hours in all",
    )
    add("--hang-timeout", type=not_negative, metavar="SECONDS", help="as for dlrt run")
    add("--resume", metavar="JOB", help="continue from the checkpoints of a job that has ended")
    add("--queue", help="send only the command, to this SQS queue's name or URL, with no question")
    add_yes(command)
    add("command", nargs="+", metavar="COMMAND")
    command.set_defaults(work=_submit)


def _submit(account: Account, args: argparse.Namespace) -> int:
    if args.max_hours == 0:
        raise Refusal("--max-hours must be above 0. For no limit, leave it out.")
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
    job = Job(name, args.command, max_hours=args.max_hours, hang_timeout=args.hang_timeout)
    job.encode()  # It refuses a command that is too long.
    if args.queue is None:
        _submit_to_stack(Stack(account, args.stack), job, args)
    elif args.code or args.resume:
        raise Refusal("--code and --resume need a stack's bucket. Use --stack instead of --queue.")
    else:
        Queue(account, args.queue).send(job)
    print(job.id)
    return 0


def _submit_to_stack(stack: Stack, job: Job, args: argparse.Namespace) -> None:
    if re.search(r"\s|^\w+=", job.command[0]):
        raise Refusal(
            "the command's first word must be a program. Do not quote the whole command, and set a "
            "variable with: env NAME=VALUE PROGRAM"
        )
    queue = stack.queue()
    selection = code.select(args.code) if args.code else None
    resumed = Resumption(stack, args.resume, selection) if args.resume else None
    mirror = resumed.mirror if resumed else stack.url(f"runs/{job.id}")
    job = dataclasses.replace(job, has_code=selection is not None, mirror=mirror)
    types = [
        text for key, text in sorted(stack.parameters.items()) if "InstanceType" in key and text
    ]
    confirm(
        args,
        f"Run {program_name(job.command)} on the stack {stack.name} in {stack.region}:",
        *(
            _describe(selection, job)
            if selection
            else ["Code: none is sent; --code sends a folder"]
        ),
        *(
            f"  Replaces the job's own, which is renamed: {name!r}"
            for name in (resumed.edited if resumed else ())
        ),
        f"Checkpoints: {mirror}",
        f"Instance: {' or '.join(types)}, billed until the job ends",
        f"Limit: {f'{job.max_hours:g} hours' if job.max_hours else 'none; --max-hours sets one'}",
    )
    if resumed:
        resumed.set_edited_aside()
    if selection:
        with tempfile.TemporaryFile() as file:
            selection.write(file)
            file.seek(0)
            stack.records.put(f"{job.id}/{CODE}", file)
    stack.records.describe(job.id, program=program_name(job.command), mirror=mirror)
    try:
        queue.send(job)
    except BaseException:
        stack.records.cancel(job.id)  # Or it would be listed as waiting for ever.
        raise
    follow = f"To watch it, run: {stack.command('logs')} --follow {job.id}"
    print(stack.trouble() or follow, file=sys.stderr)


def _describe(selection: code.Selection, job: Job) -> Iterator[str]:
    from _dlrt_tools.aws.requirements import pip_arguments

    folder, sent = selection.folder, set(selection.files)
    for word in job.command[1:]:
        if word.endswith((".py", ".sh")) and (path := folder / word).is_relative_to(folder):
            name = path.relative_to(folder)
            if name not in sent and path.is_file() and not sent.intersection(name.parents):
                why = dict(selection.left_out).get(name, "Git ignores it, or it is outside")
                raise Refusal(f"the command names {name}, which would not be sent: {why}.")
    yield f"Code: {len(sent)} file(s), {selection.size / 2**20:.1f} MiB, from {folder}"
    for name, why in selection.left_out[:_MOST_LISTED]:
        yield f"  Left out: {str(name)!r} ({why})"
    if selection.left_out[_MOST_LISTED:]:
        yield f"  Left out: {len(selection.left_out) - _MOST_LISTED} more"
    if ignored := code.ignored(folder):
        more = f" and {len(ignored) - _MOST_LISTED} more" * bool(ignored[_MOST_LISTED:])
        yield f"  Ignored by Git: {', '.join(map(repr, ignored[:_MOST_LISTED]))}{more}"
    try:
        arguments = pip_arguments(folder)
    except ValueError as error:
        raise Refusal(f"cannot use {folder / 'pyproject.toml'}: {error}") from None
    yield f"Packages: pip install {' '.join(arguments)}" if arguments else "Packages: the image's"
