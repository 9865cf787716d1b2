// The controls and the events of one episode. Users' text only ever becomes a text node.

const byId = (id) => document.getElementById(id);
const fixed = (value, digits) => (value == null ? "–" : value.toFixed(digits));
const words = (name) => name.replaceAll("_", " ");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

class Player {
  constructor(style) {
    Object.assign(this, { style, time: 0, playing: false, follow: true, zoom: 1, view: null });
    const step = (ticks) => this.seek(Math.round(this.time) + ticks);
    const keys = { " ": () => this.play(!this.playing), ArrowLeft: () => step(-1), ArrowRight: () => step(1) };
    byId("play").onclick = keys[" "];
    byId("map").onclick = keys[" "];
    byId("map").onkeydown = (event) => {
      if (!(event.key in keys)) return;
      event.preventDefault();
      keys[event.key]();
    };
    byId("scrub").oninput = (event) => this.seek(event.target.valueAsNumber);
    byId("whole").onclick = () => this.look(!this.follow, 1);
    byId("nearer").onclick = () => this.look(true, 1.5);
    byId("further").onclick = () => this.look(true, 1 / 1.5);
    byId("save").onclick = () => {
      const download = `${this.episode.scene}-${this.episode.react}-${Math.floor(this.time)}.png`;
      element("a", { href: byId("map").toDataURL(), download }).click();
    };
    new ResizeObserver(() => this.draw()).observe(byId("map"));
  }

  async open(episode, time = 0) {
    this.play(false);
    Object.assign(this, { episode, view: null });
    const clip = episode.clip == null ? null : await unpackClip(byId(`clip-${episode.clip}`).textContent);
    if (this.episode !== episode) return;
    byId("title").textContent = episode.scene;
    byId("about").textContent = episode.about;
    byId("note").textContent = [episode.reason, clip ? clip.note : episode.absence].filter(Boolean).join(" ");
    byId("screen").hidden = !clip;
    byId("events").replaceChildren(...episode.events.map((event) => this.eventButton(event, clip)));
    if (!clip) return;
    this.last = byId("scrub").max = clip.tables.ego.length - 1;
    this.view = new BirdsEye(byId("map"), clip, episode.events, this.style);
    byId("marks").replaceChildren(...episode.events.map((event) => this.mark(event)));
    this.seek(time);
  }

  eventButton(event, clip) {
    const margin = `${fixed(event.margin, 2)} ${event.unit}`;
    const button = element(
      "button",
      { disabled: !clip, onclick: () => this.seek(event.tick), className: event.factor < 1 ? "costly" : "" },
      element("time", {}, `${fixed(event.tick * this.style.dt, 1)} s`),
      element("b", {}, words(event.rule)),
      element("span", {}, [event.detail, event.other, margin].filter(Boolean).join(" · ")),
      element("output", {}, event.factor < 1 ? `× ${fixed(event.factor, 3)}` : ""),
    );
    return element("li", {}, button);
  }

  mark(event) {
    const title = `${words(event.rule)} at ${fixed(event.tick * this.style.dt, 1)} s`;
    const className = event.factor < 1 ? "costly" : "";
    const mark = element("button", { title, className, tabIndex: -1, onclick: () => this.seek(event.tick) });
    mark.style.left = `${(100 * event.tick) / Math.max(this.last, 1)}%`;
    return mark;
  }

  look(follow, factor) {
    Object.assign(this, { follow, zoom: Math.min(Math.max(this.zoom * factor, 0.3), 8) });
    byId("whole").ariaPressed = !follow;
    this.draw();
  }

  seek(time) {
    if (!this.view) return;
    this.play(false);
    this.time = Math.min(Math.max(time, 0), this.last);
    this.draw();
  }

  play(playing) {
    this.playing = playing && Boolean(this.view);
    byId("play").textContent = this.playing ? "Pause" : "Play";
    cancelAnimationFrame(this.frame);
    if (!this.playing) return;
    if (this.time >= this.last) this.time = 0;
    let before;
    const advance = (now) => {
      const seconds = Math.min((now - (before ?? now)) / 1000, 0.25); // a hidden tab gets no frames
      before = now;
      this.time = Math.min(this.time + (byId("speed").value * seconds) / this.style.dt, this.last);
      this.draw();
      if (this.time < this.last) this.frame = requestAnimationFrame(advance);
      else this.play(false);
    };
    this.frame = requestAnimationFrame(advance);
  }

  draw() {
    if (!this.view) return;
    const tick = Math.floor(this.time);
    this.view.draw(this.time, this);
    byId("scrub").value = tick;
    byId("clock").textContent = `${fixed(tick * this.style.dt, 1)} s`;
    byId("pace").textContent = `${fixed(this.view.clip.tables.ego[tick][3], 1)} m/s`;
    this.episode.events.forEach((event, index) => {
      const now = event.tick <= tick && tick < event.tick + this.style.eventTicks;
      byId("events").children[index].classList.toggle("now", now);
    });
  }
}
