"""The speed benchmark leaves nothing out. No test is timed."""

from agent.cli.app import app
from agent.web.app import ROUTERS
from benchmarks.speed import audio_routes, commands, logins
from benchmarks.speed import routes as timed_routes


def test_every_command_is_timed():
    lists = (
        commands.IMPORT_COMMAND,
        commands.ROUTINE_COMMANDS,
        commands.BULK_COMMANDS,
        commands.OFFLINE_COMMANDS,
        commands.STORELESS_COMMANDS,
    )
    lines = [line.split() for line in "\n".join([*lists, *commands.READY_MARKERS]).splitlines()]
    names = [[command.name] for command in app.registered_commands] + [
        [group.name, command.name]
        for group in app.registered_groups
        for command in group.typer_instance.registered_commands
    ]
    assert len(names) > 30
    assert [name for name in names if not any(line[: len(name)] == name for line in lines)] == []


def test_every_route_and_page_is_timed():
    routes = f"{timed_routes.API_REQUESTS}\n{timed_routes.PAGE_REQUESTS}"
    lines = [
        "POST /login",
        "POST /password",
        *logins.ROUTES,
        *routes.splitlines(),
        *audio_routes.REQUEST_NAMES,
    ]
    timed = [line.replace("?", " ").split()[:2] for line in lines]
    routes = [route for router in ROUTERS for route in router.routes]
    assert len(routes) > 30
    assert [
        route.path
        for route in routes
        if not any(m in route.methods and route.path_regex.match(path) for m, path in timed)
    ] == []
