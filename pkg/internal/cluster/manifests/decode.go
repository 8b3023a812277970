package manifests

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	strictjson "sigs.k8s.io/json"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/yamltree"
)

// identity names an object among those of all kinds.
type identity struct {
	resource source.Resource
	key      object.Key
}

// item is an object that a manifest holds.
type item struct {
	identity
	// record reports the object to the controller, or that it is gone.
	record func(changes *source.Changes, present bool)
}

// decoded is the result of decoding one document.
type decoded struct {
	items  []*item
	faults []fault
	// expansion is what its aliases add to it, in bytes.
	expansion int
}

// decoder reads the objects of one document.
type decoder struct {
	// tree parses the document a second time, to find the line numbers of faults. It is lazy, since most documents have
	// no fault.
	tree     func() yamltree.Tree
	nodeName string
	// depth counts the lists around the object in hand.
	depth int
	decoded
}

// maxListDepth allows for a List of Lists, which tools that merge files make.
const maxListDepth = 4

// decodeDocument returns nil if expanding the document's YAML aliases would add more than room bytes.
func decodeDocument(text []byte, nodeName string, room int) *decoded {
	d := decoder{tree: sync.OnceValue(func() yamltree.Tree { return yamltree.Parse(text) }), nodeName: nodeName}
	if bytes.IndexByte(text, '&') >= 0 && bytes.IndexByte(text, '*') >= 0 && !json.Valid(text) {
		d.expansion = d.tree().Expansion()
	}
	if d.expansion > room {
		return nil
	}
	data, fault := toJSON(text)
	if fault != nil {
		d.faults = append(d.faults, *fault)
	} else if !bytes.Equal(bytes.TrimSpace(data), []byte("null")) {
		d.decode(data, "", metav1.TypeMeta{})
	}
	return new(d.decoded)
}

func (d *decoder) complain(at string, c complaint) {
	d.faults = append(d.faults, fault{line: d.tree().Line(at + "." + c.field), text: c.text, harmless: c.harmless})
}

// decode reads the object at a path of the document. The items of a typed list
// may leave their type to be implied.
func (d *decoder) decode(data []byte, at string, implied metav1.TypeMeta) {
	var head struct {
		metav1.TypeMeta
		Items json.RawMessage `json:"items"`
	}
	err := json.Unmarshal(data, &head)
	version, kind := cmp.Or(head.APIVersion, implied.APIVersion), cmp.Or(head.Kind, implied.Kind)
	if err != nil || kind == "" || version == "" {
		d.complain(at, complaint{text: "this is not a Kubernetes object: it needs an apiVersion and a kind"})
		return
	}
	var items []json.RawMessage
	if itemKind, isList := strings.CutSuffix(kind, "List"); isList && json.Unmarshal(head.Items, &items) == nil {
		d.decodeItems(items, at, metav1.TypeMeta{APIVersion: version, Kind: itemKind})
		return
	}
	switch version + " " + kind {
	case "v1 Service":
		decodeAs(d, source.ServiceKind, data, at, kind, checkService)
	case "discovery.k8s.io/v1 EndpointSlice":
		decodeAs(d, source.SliceKind, data, at, kind, checkSlice)
	case "v1 Node":
		decodeAs(d, source.NodeKind, data, at, kind, nil)
	case "v1 Pod":
		decodeAs(d, source.PodKind, data, at, kind, placePod(d.nodeName))
	case "networking.k8s.io/v1 ServiceCIDR":
		decodeAs(d, source.ServiceCIDRKind, data, at, kind, nil)
	case "v1 Endpoints":
		d.complain(at, complaint{text: "Endpoints are not read: write an EndpointSlice", harmless: true})
	case "v1 EndpointSlice", "discovery.k8s.io/v1beta1 EndpointSlice":
		d.complain(at, complaint{field: "apiVersion", text: "an EndpointSlice needs apiVersion discovery.k8s.io/v1"})
	default:
		// Other kinds are ignored, but a typo such as "kind: service" must not be mistaken for one of them.
		if !typeName.MatchString(version+" "+kind) ||
			slices.ContainsFunc(readKinds, func(k string) bool { return k != kind && strings.EqualFold(k, kind) }) {
			d.complain(at, complaint{
				field: "kind", text: fmt.Sprintf("there is no kind %q in apiVersion %q", kind, version),
			})
		}
	}
}

func (d *decoder) decodeItems(items []json.RawMessage, at string, implied metav1.TypeMeta) {
	if d.depth == maxListDepth {
		d.complain(at, complaint{text: fmt.Sprintf("Lists are nested deeper than the limit of %d", maxListDepth)})
		return
	}
	d.depth++
	for i, data := range items {
		d.decode(data, fmt.Sprintf("%s.items[%d]", at, i), implied)
	}
	d.depth--
}

var (
	typeName  = regexp.MustCompile(`^([a-z0-9.-]+/)?[a-z0-9]+ [A-Za-z0-9]+$`)
	readKinds = []string{"Service", "EndpointSlice", "Node", "Pod", "ServiceCIDR"}
)

func decodeAs[A any, P source.APIObject[A], T any](
	d *decoder, k source.Kind[A, P, T], data []byte, at, name string, check func(P) []complaint,
) {
	full := P(new(A))
	complaints := unmarshal(data, full)
	if k.Namespaced {
		full.SetNamespace(cmp.Or(full.GetNamespace(), metav1.NamespaceDefault))
	} else {
		full.SetNamespace("")
	}
	if isUsable(complaints) {
		complaints = append(complaints, checkName(full)...)
		if check != nil {
			complaints = append(complaints, check(full)...)
		}
	}
	for _, c := range complaints {
		c.text = fmt.Sprintf("%s %q: %s", name, strings.TrimPrefix(full.GetNamespace()+"/"+full.GetName(), "/"), c.text)
		d.complain(at, c)
	}
	if !isUsable(complaints) {
		return
	}
	key, kept, delta := source.KeyOf(full), k.Read(full, d.nodeName), k.Delta
	d.items = append(d.items, &item{identity{k.Resource, key}, func(changes *source.Changes, present bool) {
		if present {
			delta(changes).Set(key, kept)
		} else {
			delta(changes).Set(key, nil)
		}
	}})
}

func unmarshal(data []byte, into metav1.Object) (complaints []complaint) {
	unknown, err := strictjson.UnmarshalStrict(data, into, strictjson.DisallowUnknownFields)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return []complaint{{field: mismatch.Field, text: fmt.Sprintf("%s cannot be a %s", mismatch.Field, mismatch.Value)}}
	}
	if err != nil {
		return []complaint{{text: err.Error()}}
	}
	for _, err := range unknown {
		if field, ok := errors.AsType[strictjson.FieldError](err); ok {
			complaints = append(complaints, complaint{
				field: field.FieldPath(), text: err.Error() + " is ignored", harmless: true,
			})
		}
	}
	return complaints
}
