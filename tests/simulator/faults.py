"""What can go wrong. Each fault is a function of the world, and picks its own victim and length."""

import shutil
import time

from outlast.backends.base import Notice
from outlast.journal import inbox, lease


def _agent(world):
    agents = [each for grant in world.cloud.live for each in grant.agents.values() if each.is_alive]
    if agent := agents and world.random.choice(agents):
        world.note(f"  on {agent.host.name}")
        world.promises.harm.append((world.loop.now, agent.host.name))
    return agent


def _a_while(world):
    return world.loop.now + world.timeout * world.random.choice([0.3, 0.9, 1.05, 1.3, 2.1, 4])


def _wipe(world, name):
    world.promises.harm.append((world.loop.now, name))
    shutil.rmtree(world.scratch(name), ignore_errors=True)


def power_loss(world):
    if agent := _agent(world):
        power_off(world, agent)


def power_off(world, agent):
    host, agent.missed_at = agent.host, _a_while(world)
    host.is_up = False
    for process in list(host.processes):
        process.kill()
    if world.random.random() < 0.7:
        _wipe(world, host.name)
    world.loop.call_at(_a_while(world), setattr, host, "is_up", True)


def agent_death(world):
    if agent := _agent(world):
        agent.kill()


def agent_pause(world):
    if agent := _agent(world):
        agent.pause(_a_while(world))


def machine_pause(world):
    if agent := _agent(world):
        until = _a_while(world)
        for process in agent.host.processes:
            process.pause(until)


def partition(world):
    """One node from all else, from some, or the controller from some."""
    everyone = [world.head, *world.nodes.values()]
    side = [host for host in everyone if world.random.random() < 0.4] or [world.head]
    others, until = [host for host in everyone if host not in side], _a_while(world)
    for one in side:
        for other in others if world.random.random() < 0.7 else others[:1]:
            world.network.cut(one, other, until)
    world.promises.harm += [(until, host.name) for host in everyone]


def preemption(world):
    def take_back(grant):
        names = list(grant.agents)
        world.cloud.take_back(grant)
        for name in names if world.random.random() < 0.5 else ():
            _wipe(world, name)

    for grant in world.cloud.live:
        notice = world.random.choice([0, 1, 6])
        grant.notice = Notice("preemption", "preempted", time.time() + notice) if notice else None
        world.loop.call_later(notice, take_back, grant)


def lost_replies(world):
    world.cloud.unreliable_until = _a_while(world)


def clock_jump(world):
    world.random.choice([world.head, *world.nodes.values()]).skew += world.random.choice([-3600, -5, 5, 3600])


def controller_death(world):
    world.controller.kill()
    world.loop.call_at(_a_while(world), world.run_the_command)


def controller_death_in_mid_decision(world):
    """Just after one of its next few events is in the journal."""
    world.events_until_death = world.random.randrange(1, 8)


def controller_deposed(world):
    """It is paused for so long that another takes over, and then wakes."""
    world.controller.pause(_a_while(world))
    world.run_the_command(by_force=True)


def flipped_bit(world):
    if (agent := _agent(world)) and (files := sorted(world.scratch(agent.host.name).glob("checkpoints/*/*"))):
        for path in (each for each in files if world.random.random() < 0.7):
            data = bytearray(path.read_bytes())
            data[world.random.randrange(60)] ^= 1
            path.write_bytes(data)
        world.promises.has_flipped_bits = True
        world.promises.harm.append((float("inf"), agent.host.name))


def crash(world):
    if world.promises.own_errors < 2 and (workers := [each for each in world.workers if each.process.is_alive]):
        world.promises.own_errors += 1
        world.random.choice(workers).crash()


def suspension(world):
    """The user suspends the job, and soon runs the same command again."""
    if found := lease.holder(world.directory.lease):
        inbox.post(world.directory.inbox, found[0].epoch, "suspend")


FAULTS = [
    power_loss,
    power_loss,
    agent_death,
    agent_pause,
    machine_pause,
    partition,
    partition,
    preemption,
    lost_replies,
    clock_jump,
    controller_death,
    controller_death_in_mid_decision,
    controller_deposed,
    flipped_bit,
    crash,
    suspension,
]
