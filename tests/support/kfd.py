"""The files that AMD's and Hygon's kernel drivers publish."""

MI50 = {"simd_count": 240, "gfx_target_version": 90006, "vendor_id": 0x1002}
K100_AI = {"simd_count": 480, "gfx_target_version": 90208, "vendor_id": 0x1D94}
Z100L = {"simd_count": 240, "gfx_target_version": 90106, "vendor_id": 0x1D94}
INTEGRATED = {"simd_count": 8, "gfx_target_version": 100306, "vendor_id": 0x1002}


def write_machine(root, cards, toolkit=None):
    """`toolkit` is a DTK release. Nodes 0 to 8 are processors.

    A card's "device" holds the files of its PCI device.
    """
    files = {"dev/kfd": "", "sys/module/hycu/version": "6.3.16-V1.1.0c\n"}
    if toolkit:
        files["opt/dtk/.info/rocm_version"] = f"{toolkit}\n"
    for number, node in enumerate([{"simd_count": 0}] * 9 + list(cards)):
        folder = f"sys/class/kfd/kfd/topology/nodes/{number}"
        facts = {"wave_front_size": 64, "drm_render_minor": 119 + number}
        facts |= {"unique_id": number} | node
        for name, value in facts.pop("device", {}).items():
            files[f"sys/class/drm/renderD{119 + number}/device/{name}"] = f"{value}\n"
        files[f"{folder}/properties"] = "".join(f"{k} {v}\n" for k, v in facts.items())
        files[f"{folder}/name"] = "node\n"
        files[f"{folder}/mem_banks/0/properties"] = f"size_in_bytes {64 << 30}\n"
        if node["simd_count"]:
            files[f"dev/dri/renderD{119 + number}"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
