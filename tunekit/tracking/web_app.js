// This runs before MLflow's own code. It changes nothing that the user has saved.
(() => {
  const settingsForANewBrowser = {
    // Without this, every link that lacks `workflowType` leads to MLflow's GenAI pages.
    "mlflow.workflowType_v1": '"machine_learning"',
    // The assistant's panel would open by itself, and cover a third of the leaderboard.
    "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": "true",
  };
  for (const [key, value] of Object.entries(settingsForANewBrowser)) {
    if (localStorage.getItem(key) === null) localStorage.setItem(key, value);
  }

  const leaderboard = (experiment, search) =>
    `#/experiments/${experiment}/runs?workflowType=machine_learning&viewStateShareKey=${search}`;

  // MLflow adds a shared view's filter to the address, and ignores the view if it finds one there. So after Back or a
  // reload, the address is made the plain link again, unless the user has changed the filter.
  function restoreTheLink() {
    const [, experiment, query] = location.hash.match(/^#\/experiments\/(\w+)\/runs\?(.*)/) ?? [];
    const options = new URLSearchParams(query);
    const search = options.get("viewStateShareKey");
    if (options.get("searchFilter") === `tags.\`tunekit.search\` = '${search}' and tags.\`tunekit.trial\` != ''`) {
      const mode = options.has("compareRunsMode") ? `&compareRunsMode=${options.get("compareRunsMode")}` : "";
      history.replaceState(history.state, "", leaderboard(experiment, search) + mode);
    }
  }
  restoreTheLink();
  addEventListener("popstate", restoreTheLink);

  // On a run's page, the breadcrumb leads to its search's leaderboard, and not to all runs of the experiment.
  async function followABreadcrumb(click) {
    const [, experiment, run] = location.hash.match(/^#\/experiments\/(\w+)\/runs\/(\w+)/) ?? [];
    const link = click.target.closest("[class*=breadcrumb] a");
    const leadsToTheExperiment = new RegExp(`^#/experiments/${experiment}(/runs)?(\\?|$)`).test(link?.hash);
    if (!run || !leadsToTheExperiment || click.ctrlKey || click.metaKey) return;
    click.preventDefault();
    click.stopPropagation();
    const answer = await (await fetch(`ajax-api/2.0/mlflow/runs/get?run_id=${run}`)).json();
    const search = answer.run?.data.tags?.find(tag => tag.key === "tunekit.search");
    location.hash = search ? leaderboard(experiment, search.value) : link.hash;
  }
  addEventListener("click", followABreadcrumb, { capture: true });
})();
