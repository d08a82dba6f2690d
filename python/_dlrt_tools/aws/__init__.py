"""`dlrt aws`: a thin layer on boto3, which is imported only once a command runs."""

import argparse
from collections.abc import Callable

from _dlrt_tools.arguments import Commands
from _dlrt_tools.aws import images, instances, jobs, launch, worker
from _dlrt_tools.aws.account import Account, explained


def add_command(commands: Commands) -> None:
    summary = "find EC2 images and instance types, launch instances, and queue jobs"
    aws = commands.add_parser("aws", help=summary, description=summary)
    aws.set_defaults(main=_aws)
    actions = aws.add_subparsers(dest="action", required=True)
    modules = {
        "ami": images,
        "instances": instances,
        "launch": launch,
        "submit": jobs,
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
