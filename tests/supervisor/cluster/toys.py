from tests.supervisor.toys import Ping, Pong, Toy


class Late(Toy):
    async def ping_when(self, name, text, file):
        await self.wait_for(file)
        if link := await self.context.connect(self.peers[name], Pong, lambda pong: None):
            link.post(Ping(text))
        self.note("pinged", text)
