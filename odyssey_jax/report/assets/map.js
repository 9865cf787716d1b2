// Unpack a clip, and draw one moment of it on a canvas. `clip.py` describes the tables.

async function unpackClip(base64) {
  const packed = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let at = bytes.indexOf(10) + 1;
  const header = JSON.parse(new TextDecoder().decode(bytes.subarray(0, at)));
  const steps = new DataView(bytes.buffer);
  const tables = {};
  for (const [name, [rows, columns]] of Object.entries(header.tables)) {
    tables[name] = Array.from({ length: rows }, () => []);
    for (let column = 0; column < columns; column++) {
      let sum = 0;
      for (const row of tables[name]) {
        sum += steps.getInt32(at, true);
        at += 4;
        row.push(sum / header.per_unit);
      }
    }
  }
  return { ...header, tables };
}

// The vertices of each numbered line.
function linesOf(table = []) {
  const lines = [];
  for (const [number, x, y] of table) (lines[number] ??= []).push([x, y]);
  return lines;
}

function pathOf(lines) {
  const path = new Path2D();
  lines.forEach((line) => line.forEach(([x, y], index) => (index ? path.lineTo(x, y) : path.moveTo(x, y))));
  return path;
}

function between([x, y, heading], [toX, toY, toHeading], share) {
  const turn = Math.atan2(Math.sin(toHeading - heading), Math.cos(toHeading - heading));
  return [x + share * (toX - x), y + share * (toY - y), heading + share * turn];
}

class BirdsEye {
  constructor(canvas, clip, events, style) {
    Object.assign(this, { canvas, clip, events, style, pen: canvas.getContext("2d") });
    const { ego, boxes = [], route = [], sections, signals } = clip.tables;
    const each = (table) => linesOf(table).map((line) => pathOf([line]));
    this.layers = style.layers.map(([name, paint]) => [pathOf(linesOf(clip.tables[name])), paint]);
    this.sections = each(sections);
    this.signals = each(signals);
    this.rowsAt = ego.map(() => []);
    boxes.forEach(([tick], row) => this.rowsAt[tick].push(row));
    const points = [...ego, ...(sections ?? route).map((vertex) => vertex.slice(1))];
    const range = (axis) => [Math.min, Math.max].map((pick) => points.reduce((a, p) => pick(a, p[axis]), points[0][axis]));
    this.bounds = [range(0), range(1)];
  }

  // `time` is in ticks, and may lie between two.
  draw(time, { follow, zoom }) {
    const { pen, style } = this;
    const { ego, plans = [], goal = [] } = this.clip.tables;
    const tick = Math.floor(time);
    const pose = between(ego[tick], ego[tick + 1] ?? ego[tick], time - tick);
    this.aim(follow && pose, zoom);
    for (const [path, paint] of this.layers) this.paint(path, paint);
    this.drawClocks(tick);
    this.paint(pathOf([[...ego.slice(0, tick + 1), pose]]), { line: style.ink, width: 2 });
    for (const [x, y] of goal) this.dot(x, y, 7, { fill: style.ink, line: "#fff", width: 2 });
    for (const event of this.events) {
      if (event.factor < 1) this.dot(...ego[event.tick].slice(0, 2), 5, { fill: "#fff", line: style.alarm, width: 2 });
    }
    this.drawActors(tick, time - tick);
    this.box(pose, ...style.egoSize, { fill: style.ego, line: "#fff", width: 1.2 }, true);
    if (!follow) this.dot(pose[0], pose[1], 6, { fill: style.ego, line: "#fff", width: 2 });
    const first = style.planPoses * Math.floor(tick / style.planTicks);
    const plan = plans.slice(first, first + style.planPoses);
    this.paint(pathOf([plan]), { line: style.plan, width: 2 });
    for (const [x, y] of plan) this.dot(x, y, 2.8, { fill: style.plan });
    pen.resetTransform();
    this.drawScale();
  }

  // Clear the canvas, and set the pen to metres, with y up.
  aim(centre, zoom) {
    const { canvas, pen } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const [[left, right], [bottom, top]] = this.bounds;
    const whole = Math.min(width / (right - left + 60), height / (top - bottom + 60));
    const scale = centre ? (zoom * Math.min(width, height)) / this.style.viewM : whole;
    const [x, y] = centre || [(left + right) / 2, (bottom + top) / 2];
    this.pixel = devicePixelRatio / scale;
    Object.assign(pen, { fillStyle: this.style.ground, lineJoin: "round" });
    pen.fillRect(0, 0, width, height);
    pen.setTransform(scale, 0, 0, -scale, width / 2 - scale * x, height / 2 + scale * y);
  }

  drawClocks(tick) {
    const { style } = this;
    const { opened, lights } = this.clip.tables;
    this.sections.forEach((path, index) => {
      const open = opened && opened[index][0] >= 0 && opened[index][0] <= tick;
      this.paint(path, { line: open ? style.sections[index % 2] : style.closed, width: 1.5 });
    });
    this.signals.forEach((path, index) => this.paint(path, { line: style.lights[lights?.[tick][index]], width: 3 }));
  }

  drawActors(tick, share) {
    const { style } = this;
    const { boxes } = this.clip.tables;
    const recent = this.events.filter((event) => event.tick <= tick && tick < event.tick + style.eventTicks);
    const contacts = recent.filter((event) => style.contactRules.includes(event.rule));
    const marked = contacts.map((event) => this.clip.actors[event.other]);
    for (const row of this.rowsAt[tick]) {
      const [, actor, kind, , , , length, width] = boxes[row];
      const next = boxes[row + 1]?.[1] === actor && boxes[row + 1][0] === tick + 1 ? row + 1 : row;
      const pose = between(boxes[row].slice(3), boxes[next].slice(3), share);
      const fill = marked.includes(actor) ? style.alarm : style.actors[kind];
      this.box(pose, length, width, { fill, line: fill, width: length < 2.5 ? 2.5 : 0.5 }, length >= 2.5);
    }
  }

  drawScale() {
    const { pen, canvas } = this;
    const metres = [1000, 500, 200, 100, 50, 20, 10, 5, 2].find((length) => length / this.pixel <= 110) ?? 1;
    const bottom = canvas.clientHeight - 10;
    pen.save();
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { fillStyle: this.style.ink, font: "11px system-ui, sans-serif" });
    pen.fillRect(10, bottom, metres / this.pixel, 2);
    pen.fillText(`${metres} m`, 10, bottom - 4);
    pen.restore();
  }

  paint(path, { fill, line, width, dashed }) {
    const { pen, pixel } = this;
    if (fill) {
      pen.fillStyle = fill;
      pen.fill(path);
    }
    if (line) {
      Object.assign(pen, { strokeStyle: line, lineWidth: width * pixel });
      pen.setLineDash(dashed ? [6 * pixel, 5 * pixel] : []);
      pen.stroke(path);
    }
  }

  dot(x, y, radius, paint) {
    const path = new Path2D();
    path.arc(x, y, radius * this.pixel, 0, 2 * Math.PI);
    this.paint(path, paint);
  }

  box([x, y, heading], length, width, paint, windscreen) {
    const { pen } = this;
    const path = new Path2D();
    path.rect(-length / 2, -width / 2, length, width);
    pen.save();
    pen.translate(x, y);
    pen.rotate(heading);
    this.paint(path, paint);
    pen.fillStyle = "#ffffffb0";
    if (windscreen) pen.fillRect(length / 2 - 1.7, 0.25 - width / 2, 0.55, width - 0.5);
    pen.restore();
  }
}
