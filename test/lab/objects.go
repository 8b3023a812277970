package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Object is a Kubernetes object, or a *Service, which stands for its slices too.
// Outside the core, discovery, networking and RBAC groups it needs its TypeMeta.
type Object interface {
	runtime.Object
	metav1.Object
}

// Apply creates or replaces objects, status included. They last until Delete or
// the lab's end. The proxies learn of them a moment later: see Settle and Host.Await.
func (l *Lab) Apply(t TB, objects ...Object) {
	t.Helper()
	for _, object := range objects {
		documents, err := documentsOf(object)
		Must(t, err)
		Must(t, l.objects.set(documents[0].identity, documents))
	}
}

// Delete removes objects that Apply made.
func (l *Lab) Delete(t TB, objects ...Object) {
	t.Helper()
	for _, object := range objects {
		documents, err := documentsOf(object)
		Must(t, err)
		Must(t, l.objects.set(documents[0].identity, nil))
	}
}

// store is where the proxies read objects.
type store interface {
	// replace makes documents all that stands for owner, in place of old.
	replace(owner identity, old, documents []document) error
}

// objects remembers what each applied Object stood for.
type objects struct {
	store   store
	applied sync.Map // identity → []document
}

func (o *objects) set(owner identity, documents []document) error {
	previous, _ := o.applied.Swap(owner, documents)
	old, _ := previous.([]document)
	return o.store.replace(owner, old, documents)
}

type identity struct {
	kind            schema.GroupVersionKind
	namespace, name string
}

func (i identity) String() string { return fmt.Sprintf("%s %s/%s", i.kind.Kind, i.namespace, i.name) }

// document is an object as JSON.
type document struct {
	identity
	json      []byte
	hasStatus bool
}

func documentsOf(object Object) ([]document, error) {
	parts := []Object{object}
	if service, ok := object.(*Service); ok {
		parts[0] = service.Service
		for _, slice := range service.Slices() {
			parts = append(parts, slice)
		}
	}
	documents := make([]document, len(parts))
	for i, part := range parts {
		var err error
		if documents[i], err = encode(part); err != nil {
			return nil, fmt.Errorf("encode %s: %w", part.GetName(), err)
		}
	}
	return documents, nil
}

func encode(object Object) (document, error) {
	kind := object.GetObjectKind().GroupVersionKind()
	if kind.Empty() {
		known, err := scheme()
		if err != nil {
			return document{}, err
		}
		kinds, _, err := known.ObjectKinds(object)
		if err != nil {
			return document{}, err
		}
		kind = kinds[0]
	}
	typed := object.DeepCopyObject()
	typed.GetObjectKind().SetGroupVersionKind(kind)
	data, err := json.Marshal(typed)

	hasStatus := slices.Contains([]string{"Node", "Pod"}, kind.Kind)
	if service, ok := object.(*corev1.Service); ok {
		hasStatus = service.Spec.Type == corev1.ServiceTypeLoadBalancer
	}
	return document{identity{kind, object.GetNamespace(), object.GetName()}, data, hasStatus}, err
}

var scheme = sync.OnceValues(func() (*runtime.Scheme, error) {
	s := runtime.NewScheme()
	return s, errors.Join(corev1.AddToScheme(s), discoveryv1.AddToScheme(s), networkingv1.AddToScheme(s),
		rbacv1.AddToScheme(s))
})
