// DOM creation and reconciliation. Strings become text nodes or attribute values, never markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const handlersByElement = new WeakMap();

/** Flatten nested `children` and drop falsy values other than 0. */
const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child || child === 0);

/** Set `attributes` on `element` and append `children`. Attributes named on* are event handlers. */
function populateElement(element, attributes, children) {
  const handlers = {};
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) handlers[name] = value;
    // The Content Security Policy blocks setAttribute("style", ...), but allows cssText.
    else if (name === "style") element.style.cssText = value;
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  Object.assign(element, handlers);
  handlersByElement.set(element, handlers);
  element.append(...flattenChildren(children));
  return element;
}

export const createElement = (tagName, attributes, ...children) =>
  populateElement(document.createElement(tagName), attributes, children);

export const createSvgElement = (tagName, attributes, ...children) =>
  populateElement(document.createElementNS(SVG_NAMESPACE, tagName), attributes, children);

const getNodeKey = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

/** Update `target` in place to match the text, attributes, handlers and children of `source`. */
function patchNode(target, source) {
  if (source.nodeType === Node.TEXT_NODE) {
    if (target.data !== source.data) target.data = source.data;
    return;
  }
  for (const name of target.getAttributeNames()) {
    if (name !== "open" && !source.hasAttribute(name)) target.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (target.getAttribute(name) === value) continue;
    if (name === "style") target.style.cssText = value;
    else target.setAttribute(name, value);
  }
  for (const name in handlersByElement.get(target)) target[name] = null;
  const handlers = handlersByElement.get(source);
  Object.assign(target, handlers);
  handlersByElement.set(target, handlers);
  if (source.type === "checkbox") target.checked = source.checked;
  patchChildren(target, ...source.childNodes);
}

/**
 * Reconcile the child nodes of `parent` with `children`. Nodes with the same tag name and
 * `data-key` are updated in place, which preserves focus, text selection and clicks in progress.
 */
export function patchChildren(parent, ...children) {
  const unmatchedNodes = Map.groupBy(parent.childNodes, getNodeKey);
  const nodes = flattenChildren(children).map((child) => {
    const newNode = child instanceof Node ? child : document.createTextNode(child);
    const existingNode = unmatchedNodes.get(getNodeKey(newNode))?.shift();
    if (existingNode) patchNode(existingNode, newNode);
    return existingNode ?? newNode;
  });
  for (const staleNode of [...unmatchedNodes.values()].flat()) staleNode.remove();
  let referenceNode = parent.firstChild;
  for (const node of nodes) {
    if (node === referenceNode) referenceNode = referenceNode.nextSibling;
    else parent.insertBefore(node, referenceNode);
  }
}
