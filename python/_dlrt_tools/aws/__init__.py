"""`dlrt aws`: a thin layer on boto3, which is imported only once a command runs."""

import argparse
from collections.abc import Callable

from _dlrt_tools.arguments import Commands
from _dlrt_tools.aws import (
    cancel,
    down,
    images,
    instances,
    launch,
    logs,
    status,
    submit,
    up,
    worker,
)
from _dlrt_tools.aws.account import Account, explained


def add_command(commands: Commands) -> None:
    summary = "run jobs on spot instances, and find and launch EC2 images and instances"
    aws = commands.add_parser("aws", help=summary, description=summary)
    aws.set_defaults(main=_aws)
    actions = aws.add_subparsers(dest="action", required=True)
    modules = {
        "up": up,
        "submit": submit,
        "jobs": status,
        "logs": logs,
        "cancel": cancel,
        "down": down,
        "ami": images,
        "instances": instances,
        "launch": launch,
        "worker": worker,
    }
    for name, module in modules.items():
        action = actions.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        action.add_argument("--region", help="the AWS region (default: the AWS CLI's region)")
        module.add_arguments(action)


def _aws(args: argparse.Namespace) -> int:
    work: Callable[[Account, argparse.Namespace], int] = args.work
    with explained():
        return work(Account(args.region), args)
