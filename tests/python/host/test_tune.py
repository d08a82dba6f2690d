"""Every test works on a made-up root."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import command
from made_up_hosts import Tree

SYSCTL, LIMITS = "/etc/sysctl.d/zz-dlrt.conf", "/etc/security/limits.d/zz-dlrt.conf"
SERVICES, GOVERNORS = "/etc/systemd/system.conf.d/zz-dlrt.conf", "/etc/tmpfiles.d/zz-dlrt.conf"
SOMAXCONN = "/proc/sys/net/core/somaxconn"
GOVERNOR = "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"


@pytest.fixture
def image(tmp_path):
    tree = Tree(tmp_path / "root")
    tree.write("/etc/sysctl.d/10-own.conf", "vm.swappiness = 1")
    return tree


@pytest.fixture
def running(image):
    image.write(SOMAXCONN, 128)
    image.write(GOVERNOR, "powersave")
    image.limits(files=1024)
    return image


def tune(tree, *options):
    code, out, errors = command("tune", "--root", tree.root, *options)
    assert code == 0, errors
    return out


def settings_of(tree, path):
    return tree.at(path).read_text().splitlines()[1:]


def test_it_shows_the_changes_and_makes_none(running):
    before = running.contents()
    out = tune(running)
    assert all(path in out for path in (SYSCTL, LIMITS, SERVICES, GOVERNORS))
    assert "somaxconn: 128 -> 8192" in out and "powersave -> performance" in out
    assert running.contents() == before


def test_applying_writes_the_files_and_the_live_values(running):
    tune(running, "--apply")
    assert settings_of(running, SYSCTL) == [
        "net.core.somaxconn = 8192",
        "net.core.netdev_max_backlog = 16384",
    ]
    assert settings_of(running, LIMITS)[:3] == [
        "* soft nofile 65536",
        "* hard nofile 524288",
        "* - memlock unlimited",
    ]
    assert settings_of(running, SERVICES) == [
        "[Manager]",
        "DefaultLimitNOFILE=65536:524288",
        "DefaultLimitMEMLOCK=infinity",
    ]
    assert [running.at(path).read_text() for path in (SOMAXCONN, GOVERNOR)] == [
        "8192\n",
        "performance\n",
    ]


@pytest.mark.parametrize("kind", ["image", "running"])
def test_it_can_be_repeated_and_a_revert_leaves_no_trace(request, kind):
    tree = request.getfixturevalue(kind)
    before = tree.contents()
    tune(tree, "--apply")
    tuned = tree.contents()
    assert tune(tree, "--apply") == "There is nothing to change.\n"
    assert tree.contents() == tuned != before
    assert tree.at(GOVERNORS).exists() == (kind == "running")
    tune(tree, "--revert")
    assert tree.contents() == before
    assert tune(tree, "--revert") == "There is nothing to change.\n"


def test_a_revert_leaves_a_value_that_was_changed_since(running):
    tune(running, "--apply")
    running.write(SOMAXCONN, 9000)
    tune(running, "--revert")
    assert running.at(SOMAXCONN).read_text() == "9000\n"


@settings(max_examples=25)
@given(
    values=st.lists(st.integers(1, 2**21), min_size=5, max_size=5),
    sysctl=st.sampled_from(
        [
            "net.core.somaxconn={}",
            "net/core/somaxconn = {} # ours",
            "\t-net.core.somaxconn\t=\t{}\r",
        ]
    ),
    place=st.sampled_from(
        ["/etc/sysctl.conf", "/etc/sysctl.d/99-a.conf", "/usr/lib/sysctl.d/50.conf"]
    ),
)
def test_it_never_lowers_a_value(tmp_path_factory, values, sysctl, place):
    live, configured, login, own, service = values
    tree = Tree(tmp_path_factory.mktemp("root"))
    tree.write(SOMAXCONN, live)
    tree.write(place, f"# net.core.somaxconn = 99999999\n{sysctl.format(configured)}")
    tree.write("/etc/security/limits.conf", f"*  -  nofile  {login}")
    tree.limits(files=own, hard=own)
    tree.write("/etc/systemd/system.conf", f"[Manager]\nDefaultLimitNOFILE={service}")
    tune(tree, "--apply")

    def numbers(path):
        return list(map(int, re.findall(r"\d+", tree.at(path).read_text())))

    assert numbers(SOMAXCONN) == numbers(SYSCTL)[:1] == [max(live, configured, 8192)]
    assert numbers(LIMITS)[:2] == [max(login, own, 65536), max(login, own, 524288)]
    assert numbers(SERVICES) == [max(service, 65536), max(service, 524288)]


def test_a_file_of_its_name_that_is_not_its_own_is_refused(running):
    running.write(LIMITS, "* soft nofile 9")
    before = running.contents()
    for option in ("--apply", "--revert"):
        code, _, errors = command("tune", "--root", running.root, option)
        assert code == 2 and "dlrt did not write this file" in errors
    assert running.contents() == before


def test_a_link_that_leads_out_of_the_root_is_not_followed(image, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    image.link("/etc/security", outside)
    code, _, errors = command("tune", "--root", image.root, "--apply")
    assert code == 2 and "makes it point outside" in errors
    assert not list(outside.iterdir()) and not image.at(SYSCTL).exists()


def test_a_root_that_is_no_systems_tree_is_refused(tmp_path):
    code, _, errors = command("tune", "--root", tmp_path, "--apply")
    assert code == 2 and "Check --root" in errors and not list(tmp_path.iterdir())
