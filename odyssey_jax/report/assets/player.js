// The controls and the events of one episode.

class Player {
  // `time` is the moment that was asked for, in ticks. It may lie beyond the end of this episode, so that
  // a switch to a shorter run and back keeps it.
  constructor(style) {
    Object.assign(this, { style, time: 0, last: Infinity, playing: false, follow: true, zoom: 1, view: null });
    this.hiddenShapes = new Set();
    this.changed = () => {}; // is told how to put a new moment into the address: "push", "replace" or "soon"
    byId("play").onclick = byId("map").onclick = () => this.play(!this.playing);
    byId("back").onclick = () => this.step(-1);
    byId("forward").onclick = () => this.step(1);
    byId("scrub").oninput = (event) => this.seek(event.target.valueAsNumber, "soon");
    byId("scrub").onchange = byId("plots").onpointerup = () => this.changed("replace");
    byId("plots").onpointerdown = byId("plots").onpointermove = (event) => this.drag(event);
    byId("whole").onclick = () => this.look(!this.follow, 1);
    byId("nearer").onclick = () => this.look(true, 1.5);
    byId("further").onclick = () => this.look(true, 1 / 1.5);
    byId("save").onclick = () => this.save();
    chooseByArrows(byId("events"), (index) => this.seek(this.episode.events[index].tick));
    new ResizeObserver(() => this.draw()).observe(byId("map"));
    darkScheme.addEventListener("change", () => this.view && this.drawLegend());
  }

  get tick() {
    return Math.floor(Math.min(this.time, this.last));
  }

  seconds = (ticks) => `${fixed(ticks * this.style.dt, 1)} s`;

  // Keys work while the clip is being unpacked, because they only change `time` and `playing`.
  async open(episode, time = 0) {
    this.halt();
    this.time = time;
    if (episode === this.episode) return this.draw();
    Object.assign(this, { episode, view: null, last: Infinity });
    const playable = episode.clip != null;
    byId("title").textContent = episode.scene;
    byId("about").textContent = episode.about;
    byId("events").replaceChildren(...episode.events.map((event) => this.eventButton(event, playable)));
    byId("events").hidden = !episode.scored && !episode.events.length;
    byId("player").ariaBusy = true;
    const [clip, telemetry] = playable ? await Promise.all([unpackClip(episode.clip), unpackTelemetry(episode.clip)]) : [];
    if (this.episode !== episode) return;
    byId("note").textContent = [episode.reason, clip ? clip.note : episode.absence].filter(Boolean).join(" · ");
    byId("screen").hidden = byId("legend").hidden = !clip;
    if (clip) this.load(clip, telemetry);
    byId("player").ariaBusy = false;
  }

  load(clip, { curves, shapes, cameras }) {
    const { events } = this.episode;
    this.last = byId("scrub").max = clip.tables.ego.length - 1;
    this.view = new BirdsEye(byId("map"), { clip, shapes, events }, this.style);
    this.plots = new Plots(curves, this.last);
    if (this.cameras) this.cameras.closed = true;
    this.cameras = new Cameras(cameras, this.seconds);
    byId("player").classList.toggle("with-values", curves.some((curve) => curve.own) || shapes.length > 0);
    byId("player").classList.toggle("with-cameras", Boolean(cameras));
    byId("length").textContent = `of ${this.seconds(this.last)}`;
    byId("marks").replaceChildren(...events.map((event) => this.mark(event)));
    this.drawLegend();
  }

  eventButton(event, playable) {
    const description = event.description.replaceAll("s^2", "s²").replaceAll("s^3", "s³");
    const free = event.rule === "hazard" ? "" : "no points lost"; // a collision with one has its own event
    const button = element(
      "button",
      { disabled: !playable, className: event.factor < 1 ? "costly" : "" },
      element("time", {}, this.seconds(event.tick)),
      element("b", {}, words(event.rule)),
      element("span", { className: "factor" }, event.factor < 1 ? `score × ${fixed(event.factor, 3)}` : free),
      element("span", { className: "description" }, description),
    );
    button.onclick = () => {
      button.focus({ preventScroll: true });
      this.seek(event.tick, "push");
    };
    return element("li", {}, button);
  }

  mark(event) {
    const title = `${words(event.rule)} at ${this.seconds(event.tick)}`;
    const className = event.factor < 1 ? "costly" : "";
    const mark = element("button", { title, className, tabIndex: -1, onclick: () => this.seek(event.tick, "push") });
    return styled(mark, { left: `${(100 * event.tick) / Math.max(this.last, 1)}%` });
  }

  look(follow, factor) {
    Object.assign(this, { follow, zoom: clamp(this.zoom * factor, 0.3, 8) });
    byId("whole").ariaPressed = !follow;
    this.draw();
  }

  save() {
    const { run, scene, react } = this.episode;
    const name = [run, scene, react, this.seconds(this.tick).replace(" ", "")].filter(Boolean).join("_");
    const download = `${name.replace(/[^\p{L}\p{N}_.-]+/gu, "-")}.png`;
    element("a", { href: byId("map").toDataURL(), download }).click();
  }

  // A finger seeks when it moves sideways, and not as it begins to scroll the page.
  drag(event) {
    const plot = event.target.closest(".plot");
    if (!plot || event.buttons !== 1 || (event.pointerType === "touch" && event.type === "pointerdown")) return;
    const { left, width } = plot.getBoundingClientRect();
    this.seek(Math.round((this.last * (event.clientX - left)) / width), "soon");
  }

  step(ticks, how) {
    this.seek(this.tick + ticks, how);
  }

  // To the next event, or to the one before.
  skip(direction) {
    const ahead = this.episode.events.filter((event) => Math.sign(event.tick - this.tick) === direction);
    if (ahead.length) this.seek(ahead.at(direction > 0 ? 0 : -1).tick);
  }

  seek(time, how = "replace") {
    if (this.episode.clip == null) return;
    this.halt();
    this.time = clamp(time, 0, this.last);
    this.draw();
    this.changed(how);
  }

  // A pause lands on the tick that the clock shows, so that a step from there is one tick.
  halt() {
    cancelAnimationFrame(this.frame);
    Object.assign(this, { playing: false, time: Math.floor(this.time) });
    byId("play").textContent = "Play";
  }

  play(playing) {
    if (!playing) return this.seek(this.tick);
    if (this.episode.clip == null) return;
    this.playing = true;
    byId("play").textContent = "Pause";
    if (this.time >= this.last) this.time = 0;
    let before;
    const advance = (now) => {
      const seconds = Math.min((now - (before ?? now)) / 1000, 0.25); // a hidden tab gets no frames
      before = now;
      if (this.view) this.time += (byId("speed").value * seconds) / this.style.dt;
      if (this.time >= this.last) return this.seek(this.last);
      this.draw();
      this.changed("soon");
      this.frame = requestAnimationFrame(advance);
    };
    this.frame = requestAnimationFrame(advance);
  }

  drawLegend() {
    this.legend = new Legend(this.view, this.hiddenShapes, () => this.draw());
    this.draw();
  }

  draw() {
    if (!this.view) return;
    const { tick, last, time } = this;
    this.view.draw(Math.min(time, last), this);
    for (const panel of [this.plots, this.cameras, this.legend]) panel.show(tick);
    Object.assign(byId("scrub"), { value: tick, ariaValueText: this.seconds(tick) });
    byId("clock").textContent = this.seconds(tick);
    styled(byId("plots"), { "--now": tick / Math.max(last, 1) });
    const ended = `This episode had ended by ${this.seconds(time)}. You see its last moment, at ${this.seconds(last)}.`;
    byId("ended").textContent = time > last ? ended : "";
    this.markEvents(tick);
  }

  // The list follows the clock, unless the pointer is over it.
  markEvents(tick) {
    const list = byId("events");
    const begun = this.episode.events.flatMap((event, index) => {
      const [item, now] = [list.children[index], event.tick <= tick && tick < event.tick + this.style.eventTicks];
      const before = item.classList.contains("now");
      return item.classList.toggle("now", now) && !before ? [item] : [];
    });
    if (begun.length && !list.matches(":hover")) list.scrollTop = begun[0].offsetTop;
  }
}
