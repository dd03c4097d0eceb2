import json

from supervisor.commands.verify import main
from tests.e2e.harness import picture, user


def test_verify_passes_a_server_against_itself_and_not_against_another_model(
    tiny_server, text_server, tmp_path, capsys
):
    bodies = [
        {"messages": [user("Hello")]},
        {"prompt": "One, two"},
        {"messages": [user("Hi", picture())]},
    ]
    file = tmp_path / "requests.json"
    file.write_text(json.dumps([body | {"max_tokens": 8} for body in bodies]))
    assert main([tiny_server.url, tiny_server.url, "--requests", str(file)]) == 0
    assert capsys.readouterr().out.endswith("3 of 3 requests agree\n")
    assert main([tiny_server.url, text_server.url, "--requests", str(file)]) == 1
    chat, completion, image, _ = capsys.readouterr().out.splitlines()
    assert "prompt tokens against" in chat
    assert "the answers part" in completion
    assert "gave 400" in image
