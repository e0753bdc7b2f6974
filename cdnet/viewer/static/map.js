// A slide as a map that pans and zooms, drawn by BokehJS.
// The map's unit is the µm, and its y axis points up from the top of the scanned area.
// Its methods take and give level-0 pixels.

const LAYERS = ["slide", "scores", "attention", "blur", "tissue", "ink"]; // From the bottom up.
const MOST_SQUARES_KEPT = 400;
const MICRONS_PER_PIXEL_AT_1X = 10;
const HIGHEST_MAGNIFICATION = 160;
const MARK_COLOUR = "#00e5ff";

// Bokeh's tile source is made for maps of the world. This one asks only for the squares that are on the screen.
class Squares extends Bokeh.WMTSTileSource {
  static of(slide, layer) {
    const resolution = slide.mpp * 2 ** slide.finest_zoom;
    const squares = new Squares({
      url: `${slide.address}/layers/${layer}/{Z}/{X}/{Y}`,
      tile_size: slide.square_px,
      max_zoom: slide.finest_zoom,
      initial_resolution: resolution,
      x_origin_offset: 0,
      y_origin_offset: resolution * slide.square_px,
      wrap_around: false,
    });
    squares.slide = slide;
    return squares;
  }

  is_valid_tile(x, y, zoom) {
    const [column, row] = this.tms_to_wmts(x, y, zoom);
    const side = this.tile_size * 2 ** (this.max_zoom - zoom);
    const [, , width, height] = this.slide.bounds;
    return column >= 0 && row >= 0 && column * side < width && row * side < height;
  }

  // Bokeh would choose a coarser zoom than the screen can show.
  get_level_by_extent(extent, height, width) {
    return this.get_closest_level_by_extent(extent, height * devicePixelRatio, width * devicePixelRatio);
  }

  get_tiles_by_extent(extent, zoom) {
    const squares = super.get_tiles_by_extent(extent, zoom, 0);
    const keys = squares.map(([x, y]) => this.tile_xyz_to_key(x, y, zoom));
    this.forgetOldest(new Set(keys));
    if (keys.every((key) => this.tiles.get(key)?.loaded)) this.onFilled?.();
    return squares;
  }

  // Bokeh fetches ahead whatever this returns, which would hold up the next view on a slow connection.
  children_by_tile_xyz(x, y, zoom) {
    return super.children_by_tile_xyz(x, y, zoom).filter((child) => this.tiles.has(this.tile_xyz_to_key(...child)));
  }

  // Each layer calls this when the window is resized, so a second call must change nothing.
  rescale([left, bottom, right, top], height, width) {
    const half = ((right - left) * height) / width / 2;
    return [left, (bottom + top) / 2 - half, right, (bottom + top) / 2 + half];
  }

  forgetOldest(keysInView) {
    for (const [key, square] of this.tiles) {
      if (this.tiles.size <= MOST_SQUARES_KEPT) break;
      if (keysInView.has(key)) continue;
      square.img = undefined;
      this.tiles.delete(key);
    }
  }
}

export class SlideMap {
  // The map is transparent until `onFilled` is first called.
  constructor(element, slide, onFilled) {
    this.element = element;
    this.slide = slide;
    this.layers = new Map();
    this.pan = new Bokeh.PanTool();
    const wheel = new Bokeh.WheelZoomTool({ zoom_on_axis: false, speed: 1 / 400 });
    this.plot = new Bokeh.Plot({
      x_range: new Bokeh.Range1d(),
      y_range: new Bokeh.Range1d(),
      sizing_mode: "stretch_both",
      min_border: 0,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_width: 0,
      toolbar_location: null,
      toolbar: new Bokeh.Toolbar({ tools: [this.pan, wheel], active_drag: this.pan, active_scroll: wheel }),
      context_menu: null,
    });
    this.fit();
    LAYERS.forEach((name) => this.addLayer(name));
    this.layers.get("slide").tile_source.onFilled = onFilled;
    this.mark = this.addShapes({ fill_alpha: 0, line_color: MARK_COLOUR, line_width: 3 }).data_source;
    const scaleBar = { range: this.plot.x_range, unit: "µm", bar_length: 0.12, location: "bottom_left", padding: 6 };
    this.plot.add_layout(new Bokeh.ScaleBar(scaleBar));
  }

  // Every layer and shape must have been added, since Bokeh overlooks one that is added while it starts.
  start() {
    Bokeh.Plotting.show(this.plot, this.element);
  }

  get magnification() {
    return (MICRONS_PER_PIXEL_AT_1X * this.element.clientWidth) / this.plot.x_range.span;
  }

  // At this magnification, one pixel of the scan takes one pixel of the page.
  get fullMagnification() {
    return MICRONS_PER_PIXEL_AT_1X / this.slide.mpp;
  }

  onMove(listener) {
    this.plot.x_range.change.connect(listener);
    new ResizeObserver(listener).observe(this.element);
  }

  fit() {
    const [left, top, width, height] = this.slide.bounds;
    this.lookAt(left + width / 2, top + height / 2, this.magnificationToFit(width, height) * 0.96);
  }

  zoomTo(magnification) {
    const { x_range: across, y_range: down } = this.plot;
    this.lookAt(...this.toPixels([(across.start + across.end) / 2, (down.start + down.end) / 2]), magnification);
  }

  showPatch(x, y, side) {
    this.lookAt(x + side / 2, y + side / 2, Math.min(this.fullMagnification, this.magnificationToFit(side, side) / 2));
    this.mark.data = this.shapes([[[x, y], [x + side, y], [x + side, y + side], [x, y + side]]]);
  }

  lookAt(x, y, magnification) {
    const centre = this.toMicrons([x, y]);
    const sides = [this.element.clientWidth, this.element.clientHeight];
    [this.plot.x_range, this.plot.y_range].forEach((range, axis) => {
      const lengthAt1x = sides[axis] * MICRONS_PER_PIXEL_AT_1X;
      const length = lengthAt1x / magnification;
      const pixel = length / sides[axis];
      // Bokeh draws everything half a pixel off, which would blur the slide unless the view starts half a pixel off too.
      const start = (Math.round((centre[axis] - length / 2) / pixel) + (axis ? -0.5 : 0.5)) * pixel;
      const shortest = Math.min(length, lengthAt1x / HIGHEST_MAGNIFICATION);
      range.setv({ start, end: start + length, min_interval: shortest });
    });
  }

  magnificationToFit(width, height) {
    return this.fullMagnification * Math.min(this.element.clientWidth / width, this.element.clientHeight / height);
  }

  addLayer(name) {
    const isSlide = name === "slide";
    const layer = new Bokeh.TileRenderer({
      tile_source: Squares.of(this.slide, name),
      level: isSlide ? "image" : "underlay",
      smoothing: isSlide,
      render_parents: isSlide, // A transparent layer would be drawn twice where a coarser square stands in.
      visible: isSlide,
    });
    this.layers.set(name, layer);
    this.plot.add_renderers(layer);
  }

  showLayer(name, isOn, opacity) {
    this.layers.get(name).setv({ visible: isOn, alpha: opacity });
  }

  // Adds a renderer of polygons, whose data `shapes` makes.
  addShapes(style, columns = {}) {
    const polygons = new Bokeh.Patches({ xs: { field: "xs" }, ys: { field: "ys" }, ...style });
    return this.plot.add_glyph(polygons, new Bokeh.ColumnDataSource({ data: { xs: [], ys: [], ...columns } }));
  }

  shapes(polygons) {
    const along = (axis) => polygons.map((points) => points.map((point) => this.toMicrons(point)[axis]));
    return { xs: along(0), ys: along(1) };
  }

  toMicrons([x, y]) {
    const { bounds, mpp } = this.slide;
    return [(x - bounds[0]) * mpp, (bounds[1] - y) * mpp];
  }

  toPixels([x, y]) {
    const { bounds, mpp } = this.slide;
    return [bounds[0] + x / mpp, bounds[1] - y / mpp];
  }
}
