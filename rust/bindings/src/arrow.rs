//! Hands a table to Polars through the Arrow C stream interface.

use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::types::Int64Type;
use arrow_array::{
    ArrayRef, BooleanArray, DictionaryArray, DurationNanosecondArray, Int64Array, LargeListArray,
    RecordBatch, RecordBatchIterator, StringArray, TimestampNanosecondArray, UInt32Array,
};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tracediff_core::views::{self, Column};

#[pyclass(frozen, module = "tracediff._core")]
pub struct Table(RecordBatch);

impl Table {
    pub fn new(table: views::Table) -> Self {
        let columns = table
            .into_iter()
            .map(|(name, column)| (name, array(column), true));
        Self(
            RecordBatch::try_from_iter_with_nullable(columns)
                .expect("a table's columns are equally long"),
        )
    }
}

fn array(column: Column) -> ArrayRef {
    match column {
        Column::Int(values) => Arc::new(Int64Array::from(values)),
        Column::Float(values) => Arc::new(arrow_array::Float64Array::from(values)),
        Column::Bool(values) => Arc::new(BooleanArray::from(values)),
        Column::Text(values) => Arc::new(StringArray::from(values)),
        Column::Category(codes, values) => Arc::new(DictionaryArray::new(
            UInt32Array::from(codes),
            Arc::new(StringArray::from(values)),
        )),
        Column::Time(values) => {
            Arc::new(TimestampNanosecondArray::from(values).with_timezone("UTC"))
        }
        Column::Duration(values) => Arc::new(DurationNanosecondArray::from(values)),
        Column::Ints(lists) => {
            let lists = lists
                .into_iter()
                .map(|list| list.map(|values| values.into_iter().map(Some)));
            Arc::new(LargeListArray::from_iter_primitive::<Int64Type, _, _>(
                lists,
            ))
        }
        Column::Texts(lists) => {
            let mut builder = ListBuilder::new(StringBuilder::new());
            builder.extend(
                lists
                    .into_iter()
                    .map(|list| list.map(|values| values.into_iter().map(Some))),
            );
            Arc::new(builder.finish())
        }
    }
}

#[pymethods]
impl Table {
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The protocol lets a producer ignore the request.
        drop(requested_schema);
        let batches = RecordBatchIterator::new([Ok(self.0.clone())], self.0.schema());
        PyCapsule::new_with_value(
            py,
            FFI_ArrowArrayStream::new(Box::new(batches)),
            c"arrow_array_stream",
        )
    }
}
