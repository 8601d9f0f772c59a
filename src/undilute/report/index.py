"""One line for each experiment of a run."""

from dataclasses import dataclass
from functools import cached_property

from undilute import spelling
from undilute.records import Answer
from undilute.report import answers, words


@dataclass(frozen=True)
class Entry:
    name: str
    answer: Answer | None = None
    page: str | None = None
    error: str | None = None

    @cached_property
    def verdict(self) -> answers.Statement:
        return (
            answers.opening(self.answer)[0] if self.answer else answers.Statement("Failed", self.error or "")
        )

    @property
    def progress(self) -> str:
        if self.answer is None or self.answer.progress is None:
            return spelling.NONE
        found = self.answer.progress
        if not self.answer.settings["before_end"]:
            return f"Ended {found.end}" if found.end else "No end declared"
        return (
            f"{spelling.counted(found.days_left, 'day')} left; ends {found.end}"
            if found.days_left
            else "Running"
        )

    @property
    def headline(self) -> list[str]:
        if self.answer is None or self.verdict.label == "Invalid":
            return []
        rows = self.answer.primary_headlines
        return [f"{one.variant}: {one.metric} {words.size(one)}" for one in rows]

    @property
    def finding(self) -> str:
        if self.answer is None or not self.answer.findings:
            return self.error or spelling.NONE
        worst = self.answer.worst_findings_first[0]
        first_sentence = worst.message.partition(". ")[0].removesuffix(".")
        return f"{worst.severity.capitalize()}, `{worst.code}`: {first_sentence}."
