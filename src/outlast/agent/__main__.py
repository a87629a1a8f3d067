import sys

from outlast import garbage

with garbage.importing():
    import asyncio

    import msgspec

    from outlast.agent.node import Node
    from outlast.wire.launch import AgentConfig

# The back end records this process before it sends the configuration. With none, nobody knows of us.
if config := sys.stdin.buffer.read():
    sys.exit(asyncio.run(Node(msgspec.json.decode(config, type=AgentConfig)).run()))
