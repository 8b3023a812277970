package controller

import (
	"reflect"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
)

// inventory holds the one copy of the source's objects.
type inventory struct {
	services map[object.Key]*object.Service
	slices   map[object.Key]*object.Slice
	// slicesOf holds each Service's slices, sorted by name.
	slicesOf map[model.ServiceName][]*object.Slice

	nodes map[object.Key]*object.Node
	pods  map[object.Key]*object.Pod
	cidrs map[object.Key]*object.ServiceCIDR
}

func newInventory() inventory {
	return inventory{
		services: map[object.Key]*object.Service{},
		slices:   map[object.Key]*object.Slice{},
		slicesOf: map[model.ServiceName][]*object.Slice{},
		nodes:    map[object.Key]*object.Node{},
		pods:     map[object.Key]*object.Pod{},
		cidrs:    map[object.Key]*object.ServiceCIDR{},
	}
}

// merge folds delta into held, and returns the number of objects that really
// changed. It calls changed, if there is one, for each; nil stands for no object.
func merge[T any](held map[object.Key]*T, delta source.Delta[T], changed func(key object.Key, was, now *T)) int {
	count := 0
	set := func(key object.Key, now *T) {
		was := held[key]
		if reflect.DeepEqual(was, now) {
			return
		}
		if now == nil {
			delete(held, key)
		} else {
			held[key] = now
		}
		count++
		if changed != nil {
			changed(key, was, now)
		}
	}
	if delta.Whole {
		for key := range held {
			if delta.Items[key] == nil {
				set(key, nil)
			}
		}
	}
	for key, now := range delta.Items {
		set(key, now)
	}
	return count
}

// reindex moves a slice in slicesOf. A new label may give it to another Service.
func (i *inventory) reindex(was, now *object.Slice) {
	if was != nil {
		rest := slices.DeleteFunc(i.slicesOf[was.Service], func(slice *object.Slice) bool { return slice == was })
		i.slicesOf[was.Service] = rest
		if len(rest) == 0 {
			delete(i.slicesOf, was.Service)
		}
	}
	if now != nil {
		siblings := i.slicesOf[now.Service]
		at, _ := slices.BinarySearchFunc(siblings, now, func(a, b *object.Slice) int {
			return strings.Compare(a.Name, b.Name)
		})
		i.slicesOf[now.Service] = slices.Insert(siblings, at, now)
	}
}
