// The table of episodes, which sorts, filters and opens them in the player.

const PAGE_ROWS = 200;

class EpisodeTable {
  constructor(episodes, columns, player) {
    Object.assign(this, { episodes, columns, player, shown: PAGE_ROWS, key: null, sign: 1 });
    this.heads = columns.map(({ key, label, digits }) => {
      const button = element("button", { onclick: () => this.sortBy(key) }, label);
      return element("th", { className: digits == null ? "" : "number" }, button);
    });
    byId("heads").append(...this.heads);
    byId("search").oninput = () => this.filter(null);
    byId("chosen").onclick = () => this.filter(null);
    byId("more").onclick = () => {
      this.shown += 5 * PAGE_ROWS;
      this.fill();
    };
    for (const button of document.querySelectorAll("[data-among]")) {
      button.onclick = () => {
        byId("search").value = "";
        this.filter({ ...button.dataset, label: button.textContent });
        byId("episodes").scrollIntoView({ block: "nearest" });
      };
    }
    this.open(episodes.find((episode) => episode.clip != null) ?? episodes[0]);
  }

  sortBy(key) {
    Object.assign(this, { sign: key === this.key ? -this.sign : 1, key });
    const { compare } = new Intl.Collator("en", { numeric: true });
    this.episodes.sort(({ [key]: a }, { [key]: b }) => {
      if (a == null || b == null) return (a == null) - (b == null);
      return this.sign * (typeof a === "string" ? compare(a, b) : a - b);
    });
    this.heads.forEach((head, index) => {
      head.ariaSort = this.columns[index].key !== key ? null : this.sign > 0 ? "ascending" : "descending";
    });
    this.fill();
  }

  // `chosen` is a tag or a penalty that was clicked.
  filter(chosen) {
    Object.assign(this, { chosen, shown: PAGE_ROWS });
    Object.assign(byId("chosen"), { hidden: !chosen, textContent: `${chosen?.label} ×` });
    this.fill();
  }

  matches(episode) {
    if (this.chosen) return episode[this.chosen.among].includes(this.chosen.name);
    const text = [episode.scene, episode.run, episode.end, ...episode.tags, ...episode.penalties].join(" ");
    const wanted = words(byId("search").value).toLowerCase().split(" ");
    return wanted.every((word) => words(text).toLowerCase().includes(word));
  }

  fill() {
    const found = this.episodes.filter((episode) => this.matches(episode));
    this.rows = new Map(found.slice(0, this.shown).map((episode) => [episode, this.row(episode)]));
    this.rows.get(this.player.episode)?.classList.add("open");
    byId("rows").replaceChildren(...this.rows.values());
    byId("count").textContent = `${found.length} of ${this.episodes.length}`;
    byId("more").hidden = found.length <= this.shown;
  }

  row(episode) {
    const cells = this.columns.map(({ key, digits }) => {
      const value = episode[key];
      if (key === "scene") {
        const button = element("button", { className: episode.clip == null ? "" : "playable", title: value }, value);
        return element("td", {}, button);
      }
      if (digits == null) return element("td", {}, value);
      const tone = key === "RC" || key.startsWith("P_") ? (value < 1 ? "costly" : "quiet") : "";
      return element("td", { className: `number ${value == null ? "quiet" : tone}` }, fixed(value, digits));
    });
    const onclick = () => this.open(episode).then(() => byId("player").scrollIntoView({ block: "nearest" }));
    return element("tr", { onclick }, ...cells);
  }

  open(episode, time) {
    this.rows?.get(this.player.episode)?.classList.remove("open");
    const opened = this.player.open(episode, time);
    if (this.rows) this.rows.get(episode)?.classList.add("open");
    else this.fill();
    const siblings = this.episodes.filter((other) => other.scene === episode.scene && other.clip != null);
    const buttons = siblings.sort((a, b) => a.order - b.order).map((other) => {
      const onclick = () => this.open(other, this.player.time);
      const label = [other.run, other.react].filter(Boolean).join(" · ");
      return element("button", { onclick, ariaPressed: other === episode }, label);
    });
    byId("siblings").replaceChildren(...(siblings.some((other) => other !== episode) ? buttons : []));
    return opened;
  }
}

const data = JSON.parse(byId("data").textContent);
const player = new Player(data.style);
if (byId("episodes")) new EpisodeTable(data.episodes, data.columns, player);
else player.open(data.episodes[0], data.tick);
