"""A fault planted in outlast for each promise, to show that the simulator notices."""

from outlast.agent import attempt, member
from outlast.agent.node import Node
from outlast.backends.base import Allocation
from outlast.control import blame, provider, starts
from outlast.format.sealed import Seal
from outlast.store import transfers


def _check_no_hashes():
    Seal.check = lambda *_: None


def _forget_what_was_protected():
    starts._expected = lambda *_: None


def _recycle_too_soon():
    member.Member._pin = lambda _: None
    transfers.PARITY_SLOTS = 1


def _never_fence():
    attempt.Attempt._renew_lease = lambda self, *_: setattr(self, "_lease", 1e12)


def _take_a_time_out_for_gone():
    act = provider.Provider._act

    def hastily(self, name, call):
        try:
            return act(self, name, call)
        except OSError:
            return Allocation(name, "ABSENT")

    provider.Provider._act = hastily


def _blame_the_first_exit():
    verdict = blame.verdict

    def hastily(attempt, reports, team):
        attempt.losses = []
        return verdict(attempt, reports, team)

    blame.verdict = hastily


def _obey_only_the_first_controller():
    answer = Node._answer

    async def loyally(self, request, *streams):
        is_another = self._epoch and getattr(request, "epoch", self._epoch) != self._epoch
        return False if is_another else await answer(self, request, *streams)

    Node._answer = loyally


SABOTAGE = {
    1: _check_no_hashes,
    2: _forget_what_was_protected,
    3: _recycle_too_soon,
    4: _never_fence,
    5: _take_a_time_out_for_gone,
    6: _obey_only_the_first_controller,
    7: _blame_the_first_exit,
}
