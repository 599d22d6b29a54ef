"""The same tokens at two batch sizes."""

from setting import Setting, bytes_beside_profile
from timing import Word, ask


def run(setting: Setting) -> None:
    archive = setting.scratch / "near.kvt"
    rows = [["", "batch", "level", "alone, bytes", "added beside the other", "share"]]
    for model in setting.models:
        base = setting.workloads.document(model, 0)
        for batch in (16, 1) if len(setting.models) > 1 else (16,):
            copy = setting.workloads.document(model, 0, batch=batch)
            choices: dict[int, list[Word]] = {2: [], 9: ["--profile", setting.profile(model)]}
            for level, flags in choices.items():
                archive.unlink(missing_ok=True)
                ask("pack", archive, copy, "--level", level, *flags)
                alone = bytes_beside_profile(archive)
                archive.unlink()
                ask("pack", archive, base, "--level", level, *flags)
                added = ask("pack", archive, copy, "--level", level)["bytes_added"]
                ask("verify", archive, "--against", copy.parent)
                sizes = [f"{alone:,}", f"{added:,}", f"{added / alone:.1%}"]
                rows.append([model.name, str(batch), str(level), *sizes])
    setting.report.table("A document at a small batch size, beside the same at 512.", rows)
