"""Why a job would miss, why it is slow to compile, and the page that shows a build."""
