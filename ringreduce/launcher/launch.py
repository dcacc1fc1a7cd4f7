"""A whole launch: reach the hosts, check them, run the job, and answer signals meanwhile."""

from __future__ import annotations

import asyncio
import signal
import socket

from ringreduce.launcher import link, remote
from ringreduce.launcher.channel import append
from ringreduce.launcher.console import Console
from ringreduce.launcher.failure import LaunchError
from ringreduce.launcher.hosts import Host
from ringreduce.launcher.job import Job, Order, Output, Site
from ringreduce.launcher.link import Link
from ringreduce.launcher.plan import Plan, forwarded

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_STRAGGLERS = 2.0  # Seconds that other hosts get, once one has failed, so that one message lists them all.


def launch(plan: Plan) -> int:
    """Run the plan and return ringrun's exit status."""
    local = {host: link.fork_agent(plan.exports) for host in plan.hosts if host not in plan.routes}
    return asyncio.run(Launch(plan, local).run())


class Launch:
    def __init__(self, plan: Plan, local: dict[Host, socket.socket]) -> None:
        self._plan, self._local = plan, local
        self._links: list[Link] = []
        self._job: Job | None = None
        self._ending = False  # The work that is left must not be cut short.
        self._interruption: LaunchError | None = None
        self._interrupted = asyncio.Event()

    async def run(self) -> int:
        plan, loop = self._plan, asyncio.get_running_loop()
        self._console = Console(
            plan.size, plan.timestamps, plan.output_folder, lambda: self._interrupt(signal.SIGPIPE)
        )
        self._work = asyncio.create_task(self._start_and_run())
        for number in _ENDING:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, self._interrupt, number)
        for number in _PASSED_ON:
            loop.add_signal_handler(number, self._pass_on, number)
        # The watchdog answers SIGURG with what its rank is doing. Any other process ignores it.
        loop.add_signal_handler(signal.SIGQUIT, self._pass_on, signal.SIGURG)
        loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        if plan.call_folder:  # Our input ends when the caller of ringreduce.run has gone.
            self._console.read_input(lambda _: self._interrupt(signal.SIGHUP))

        failure = None
        try:
            await self._work
        except LaunchError as error:
            failure = error
        except asyncio.CancelledError:
            failure = self._interruption
        finally:
            await asyncio.gather(*(each.close(patience=1.0 if failure else 5.0) for each in self._links))
        await self._flush()
        if self._console.lost_output and not failure:
            failure = LaunchError("every rank succeeded, but some of their output could not be written.")
        if failure and plan.call_folder:
            append(plan.call_folder / "failure", str(failure))
        elif failure and failure.status != 128 + signal.SIGPIPE:
            self._console.say(str(failure))
            await self._flush()
        return failure.status if failure else 0

    async def _flush(self) -> None:
        """Wait for a slow reader of our output, but not once we have been told to stop."""
        flushing, interrupted = (
            asyncio.create_task(self._console.flush()),
            asyncio.create_task(self._interrupted.wait()),
        )
        await asyncio.wait([flushing, interrupted], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([flushing], timeout=0.5)

    def _interrupt(self, number: signal.Signals) -> None:
        if self._interruption:
            if number == signal.SIGINT:  # A second Ctrl-C.
                self._pass_on(signal.SIGKILL)
            return
        self._interruption = LaunchError(f"the job was stopped by {number.name}.", 128 + number)
        self._interrupted.set()
        if self._job:
            self._job.stop(self._interruption, number if number == signal.SIGINT else signal.SIGTERM)
        elif not self._ending:
            self._work.cancel()

    def _suspend(self) -> None:
        self._pass_on(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        self._pass_on(signal.SIGCONT)

    def _pass_on(self, number: int) -> None:
        for each in self._links:
            if each.about:
                each.send("signal", number=number)

    async def _start_and_run(self) -> None:
        await self._run_job(await self._connected(await self._reach_hosts()), self._order(), self._console)

    async def _connected(self, sites: list[Site]) -> list[Site]:
        plan = self._plan
        if plan.verbose:
            for site in sites:
                about = site.link.about
                self._console.say(
                    f"{site.link.host.name}:{site.ranks} uses {about['vendor']} ({about['library']})"
                )
        if len(sites) > 1:
            from ringreduce.launcher import preflight  # A job on one host starts sooner without it.

            sites = await preflight.connect_sites(sites, plan, self._console.say)
        return sites

    def _order(self) -> Order:
        plan = self._plan
        return Order(
            plan.command,
            plan.exports,
            plan.mpi_arguments,
            plan.start_timeout,
            self._console.windows,
            plan.call_folder,
        )

    async def _run_job(self, sites: list[Site], order: Order, output: Output) -> None:
        self._job = Job(sites, order, output)
        feeding = asyncio.create_task(self._feed(self._job))
        try:
            await self._job.run()
        finally:
            feeding.cancel()

    async def _feed(self, job: Job) -> None:
        while await job.hungry.wait():
            job.hungry.clear()
            if self._plan.call_folder:
                job.feed("")
            else:
                self._console.read_input(job.feed)

    async def _reach_hosts(self) -> list[Site]:
        plan = self._plan
        for host in plan.hosts:
            if host in self._local:
                self._links.append(await link.to_forked(host, self._local[host]))
            else:
                route = plan.routes[host]
                self._links.append(await remote.connect(host, route, forwarded(plan, route)))
        waits = [asyncio.create_task(each.ready()) for each in self._links]
        await asyncio.wait(waits, timeout=plan.start_timeout, return_when=asyncio.FIRST_EXCEPTION)
        if any(each.lost.done() for each in self._links):
            await asyncio.wait(waits, timeout=_STRAGGLERS)
        problems = [str(wait.exception()) for wait in waits if wait.done() and wait.exception()]
        problems = problems or [
            link.unanswered(each.host, plan.routes.get(each.host, ["fork"])[0], plan.start_timeout)
            for each in self._links
            if not each.about
        ]
        for wait in waits:
            wait.cancel()
        if problems:
            raise LaunchError("\nringrun: ".join(problems))

        link.check_same_mpi(self._links)
        sites: dict[str, Site] = {}
        for each in self._links:
            same = sites.get(each.about["identity"], Site(each, 0))  # One host may be listed under two names.
            sites[each.about["identity"]] = Site(same.link, same.ranks + each.host.slots)
            if same.link is not each:
                self._console.say(
                    f"{same.link.host.name} and {each.host.name} are one host, "
                    "so their ranks are numbered together."
                )
            elif each.host in plan.routes:  # This host cannot freeze without us.
                each.expect_pulse(plan.silence)
        return list(sites.values())
