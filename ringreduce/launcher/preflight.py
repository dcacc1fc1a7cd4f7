"""Settling how the hosts will talk, before MPI gets the chance to hang on something that does not work."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from ringreduce.launcher import networks, rdma
from ringreduce.launcher.failure import LaunchError
from ringreduce.launcher.job import Job, Order, Site
from ringreduce.launcher.plan import Plan
from ringreduce.launcher.survey import Survey
from ringreduce.mpi import tuning
from ringreduce.mpi.devices import Interface
from ringreduce.mpi.library import Vendor

_TRIAL = [sys.executable, "-m", "ringreduce.mpi.trial"]


async def connect_sites(sites: list[Site], plan: Plan, say: Callable[[str], None]) -> list[Site]:
    """The same sites, each with its address and with the variables that keep MPI and NCCL on what works."""
    survey = Survey(sites, plan.start_timeout / 2)
    try:
        await asyncio.wait_for(survey.take(), plan.start_timeout)
        choices = survey.choices | tuning.from_arguments(plan.mpi_arguments)
        network = await asyncio.wait_for(survey.choose(plan.interfaces, choices), plan.start_timeout)
    except asyncio.TimeoutError:
        silent = sorted(survey.awaited())
        raise LaunchError(
            f"{', '.join(silent)} stopped answering during the checks.", symptom="unreachable", hosts=silent
        ) from None
    finally:
        survey.close()
    if plan.verbose:
        say(f"the hosts reach each other on {networks.title(network)}")
    sites = [
        replace(site, address=each.address, interface=each.name, defaults=tuning.on_interface(each.name))
        for site, each in zip(sites, network, strict=True)
    ]
    sites = await _with_transport(sites, survey, choices, plan, say)
    await _test_choices(sites, choices, plan)
    return sites


async def _test_choices(sites: list[Site], choices: dict[str, str], plan: Plan) -> None:
    """Probes do not show what MPI makes of the user's settings. Only those that may break it cost a trial."""
    doubts = [tuning.transport_choice(choices), tuning.forbids_sockets(choices)]
    cure = "Change or remove that setting."
    excluded = sites[0].link.about["vendor"] == Vendor.OPEN_MPI and choices.get(tuning.TCP_EXCLUDE)
    if excluded and not networks.among(excluded.split(","))(Interface("lo", "127.0.0.1/8")):
        doubts.append(f"btl_tcp_if_exclude={excluded}")
        cure = f"Open MPI uses loopback unless it is excluded too: write btl_tcp_if_exclude=lo,{excluded}."
    if any(doubts) and (problem := await _trial(sites, plan)):
        raise LaunchError(f"MPI carries no traffic with {' '.join(filter(None, doubts))}: {problem}\n{cure}")


async def _with_transport(
    sites: list[Site], survey: Survey, choices: dict[str, str], plan: Plan, say: Callable[[str], None]
) -> list[Site]:
    """Settle between RDMA and sockets, unless the user has."""

    def equipped(defaults: Sequence[dict[str, str]]) -> list[Site]:
        return [
            replace(site, defaults={**site.defaults, **more})
            for site, more in zip(sites, defaults, strict=True)
        ]

    sockets = [tuning.over_sockets(site.interface) for site in sites]
    if plan.sockets_only:
        return equipped(sockets)
    if not any(port.active for ports in survey.ports for port in ports):
        # Whatever else the user has chosen, UCX has only sockets left, and must stay on this network.
        sites = equipped([{tuning.UCX_DEVICES: site.interface} for site in sites])
    if tuning.transport_choice(choices):
        return sites
    if any(survey.ports) and (exclusion := tuning.forbids_rdma(choices)):
        say(f"RDMA was not tested, because {exclusion} is set. MPI and NCCL choose their transports.")
        return sites
    proven = await rdma.prove(
        survey.names,
        survey.ports,
        lambda ports: _trial(equipped([tuning.over_rdma([p]) for p in ports]), plan),
        say,
    )
    if plan.verbose:
        say(f"using RDMA on {', '.join(port.name for port in proven[0])}" if proven else "using sockets")
    return equipped([tuning.over_rdma(ports) for ports in proven] if proven else sockets)


class _Transcript:
    def __init__(self) -> None:
        self.text = ""

    def write(self, speaker: int | str, stream: str, text: str) -> None:
        self.text += text

    def congested(self) -> bool:
        return False

    def gist(self) -> str:
        lines = [line.strip() for line in self.text.splitlines() if any(map(str.isalpha, line))]
        return "".join(f"\n      {line}" for line in lines[:2])


async def _trial(sites: Sequence[Site], plan: Plan) -> str | None:
    """Run a real MPI exchange with one rank on each host. None if it works, otherwise what went wrong."""
    transcript, timeout = _Transcript(), plan.start_timeout / 2
    order = Order(_TRIAL, plan.exports, plan.mpi_arguments, plan.start_timeout)
    job = Job([replace(site, ranks=1) for site in sites], order, transcript)
    silence = LaunchError(f"nothing arrived in {timeout:g} s.")
    deadline = asyncio.get_running_loop().call_later(timeout, job.fail, silence)
    try:
        await job.run()
    except LaunchError as error:
        if not job.began and error is not silence:
            raise  # mpiexec itself has failed, which says nothing about the transport.
        return str(error).partition("\n")[0] + transcript.gist()
    finally:
        deadline.cancel()
    return None
