"""Faults planted under the kernels' callers. The first two were seen in llama.cpp's log from an Apple M1."""


def plant_unwritten_rows(monkeypatch, folder, size):
    """Tiles of this size compute only the first half of their rows, and say nothing."""
    from minillm.backends.vulkan.device import Device
    from minillm.backends.vulkan.variants import COOPERATIVE_TILES, SCALAR_TILES

    monkeypatch.setenv("MINILLM_CACHE", str(folder))
    shapes = {(tile.rows, tile.tokens) for tile in SCALAR_TILES + COOPERATIVE_TILES if tile.size == size}

    def broken(kernel):
        if not kernel.shader.startswith("matmul") or kernel.constants[17:19] not in shapes:
            return kernel
        # With a workgroup too small, as if the driver had ignored that constant, the last patches have no thread.
        return kernel._replace(constants=(kernel.constants[0] // 2, *kernel.constants[1:]))

    _miscompile(monkeypatch, Device, broken)


def plant_nan_dequantiser(monkeypatch, folder, type_name):
    """This type's block scales reach the kernels as NaN."""
    from minillm.backends.vulkan import layout, matrix

    monkeypatch.setenv("MINILLM_CACHE", str(folder))

    def broken(name):
        right = layout.layout_of(name)
        nan = right.fields[3]._replace(flip=0x7E00, integers=((),) * len(right.fields[3].integers))
        return right._replace(fields=(*right.fields[:3], nan)) if name == type_name else right

    monkeypatch.setattr(matrix, "layout_of", broken)


def plant_wrong_number(monkeypatch, folder, shader, index, wrong):
    """One of this shader's push constants arrives as `wrong` of what was sent."""

    def broken(dispatch):
        numbers = list(dispatch.numbers)
        numbers[index] = wrong(numbers[index])
        return dispatch._replace(numbers=numbers)

    misdispatch(monkeypatch, folder, shader, broken)


def misdispatch(monkeypatch, folder, shader, broken):
    from minillm.backends.vulkan import engine

    monkeypatch.setenv("MINILLM_CACHE", str(folder))
    submissions = engine.Submissions

    def changed(command):
        hit = isinstance(command, engine.Dispatch) and command.kernel.shader.removesuffix("_coopmat") == shader
        return broken(command) if hit else command

    def record(device, stages, timed):
        return submissions(device, [each._replace(commands=[*map(changed, each.commands)]) for each in stages], timed)

    monkeypatch.setattr(engine, "Submissions", record)


def _miscompile(monkeypatch, device_class, broken):
    from minillm.backends.vulkan import backend

    create = device_class.create_pipeline
    monkeypatch.setattr(device_class, "create_pipeline", lambda self, kernel: create(self, broken(kernel)))
    monkeypatch.setattr(backend, "open_device", device_class)  # the shared device keeps its sound pipelines
