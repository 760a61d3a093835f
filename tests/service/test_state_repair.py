import shutil

from tests.support.process import command, until


async def test_status_finds_the_sidecar_again_after_its_folder_is_deleted(start):
    sidecar = await start()
    shutil.rmtree(sidecar.state.rename(sidecar.folder / "deleted"))
    await until((sidecar.state / "address").exists)
    assert (await command("status", env=sidecar.env))[0] == 0
