from actors.api.responses.dialect import RESPONSES
from tests.actors.api.dialect_harness import answer, tool_call

TOOLS = [{"type": "function", "name": "f"}, {"type": "custom", "name": "patch"}]


def text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item.get("input", item.get("arguments"))


def test_a_keep_alive_holds_exactly_what_the_events_before_it_have_built():
    said = "Sure." + tool_call("f", '{"a": 1}') + tool_call("patch", '{"input": "+a"}')
    _, events = answer(RESPONSES, {"input": "Hi", "tools": TOOLS}, said, reasoning="Hm")
    built, compared = [], set()
    for event in events:
        match event["type"].removeprefix("response."):
            case "output_item.added":
                built.append(["in_progress", ""])
            case "output_item.done":
                built[-1][0] = "completed"
            case "in_progress":
                output = event["response"]["output"]
                assert [[item["status"], text_of(item)] for item in output] == built
                compared.add(len(built))
            case _:
                if "delta" in event:
                    built[-1][1] += event["delta"]
    assert compared == {0, 1, 2, 3, 4}
