"""What `dlrt aws submit --resume` takes over from an earlier job."""

import tarfile
import tempfile
import time

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import every, ignoring
from _dlrt_tools.aws.code import Selection
from _dlrt_tools.aws.job_files import object_name
from _dlrt_tools.aws.records import CODE
from _dlrt_tools.aws.stack import Stack


class Resumption:
    def __init__(self, stack: Stack, given: str, selection: Selection | None) -> None:
        self._records = records = stack.records
        job = stack.find_job(given)
        if (mirror := records.description(job).get("mirror")) is None:
            raise Refusal(f"{job} was given no mirror. Submit its command again, with its own.")
        self.mirror: str = mirror
        chain = [e for e in records.folders() if records.description(e).get("mirror") == mirror]
        for other in chain:
            if not records.history(other).is_over(time.time()):
                raise Refusal(f"{other} has not ended. See: {stack.command('logs')} -f {other}")
        self._last, self._files = chain[-1], records.key(f"{chain[0]}/files/")
        self.edited = self._find_edited(selection) if selection else []
        """Files that the earlier job has written, and that the user has since changed too."""

    def _find_edited(self, selection: Selection) -> list[str]:
        records = self._records
        listed = every(
            records.s3, "list_objects_v2", "Contents", Bucket=records.bucket, Prefix=self._files
        )
        written = {each["Key"].removeprefix(self._files) for each in listed}
        both = {str(name) for name in selection.files if object_name(str(name)) in written}
        with tempfile.TemporaryFile() as file, ignoring("404", "NoSuchKey"):
            if both:
                records.s3.download_fileobj(
                    records.bucket, records.key(f"{self._last}/{CODE}"), file
                )
                file.seek(0)
                with tarfile.open(fileobj=file) as archive:
                    for member in (each for each in archive if each.name in both and each.isfile()):
                        before = archive.extractfile(member)
                        if (
                            before
                            and before.read() == (selection.folder / member.name).read_bytes()
                        ):
                            both.remove(member.name)
        return sorted(both)

    def set_edited_aside(self) -> None:
        """The user's version wins, and the job's is kept beside it."""
        s3, bucket = self._records.s3, self._records.bucket
        for key in (self._files + object_name(name) for name in self.edited):
            s3.copy({"Bucket": bucket, "Key": key}, bucket, f"{key}.{self._last}")
            s3.delete_object(Bucket=bucket, Key=key)
